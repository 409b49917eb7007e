#include "compiler/emit/Source.h"

#include "compiler/support/Names.h"

#include <mlir/IR/Matchers.h>

using namespace mlir;

namespace attnc {
namespace {

constexpr size_t kLongestName = 40, kLineWidth = 100;

// C++'s keywords, and the macros of CUDA and of a host's headers that identifier() could spell.
constexpr StringLiteral kLanguage =
    "alignas alignof and asm auto bitand bitor bool break case catch char class compl concept "
    "const consteval constexpr constinit continue decltype default delete do double else enum "
    "explicit export extern false float for friend goto if inline int long mutable namespace new "
    "noexcept not nullptr operator or private protected public register requires return short "
    "signed sizeof static struct switch template this throw true try typedef typeid typename "
    "typeof union unsigned using virtual void volatile while xor "
    "threadIdx blockIdx blockDim gridDim warpSize alloca assert offsetof errno linux unix stdin "
    "stdout stderr";

bool isOfTheLanguage(StringRef name) {
  static const llvm::StringSet<> words(llvm::from_range, llvm::split(kLanguage, ' '));
  return words.contains(name);
}

bool isInWord(char c) { return llvm::isAlnum(c) || c == '_'; }

std::string floatLiteral(float value) {
  if (std::isinf(value)) return value < 0 ? "(-infinity())" : "infinity()";
  if (std::isnan(value)) return "__int_as_float(0x7fffffff)";
  std::string text = fmt::format("{}", value);
  text += text.find_first_of(".e") == std::string::npos ? ".0f" : "f";
  return std::signbit(value) ? "(" + text + ")" : text;
}

std::string integerLiteral(const APInt& value) {
  if (value.getBitWidth() == 1) return value.isZero() ? "false" : "true";
  const char* suffix = value.getBitWidth() == 64 ? "ll" : "";
  if (value.isMinSignedValue()) return fmt::format("({}{} - 1)", value.getSExtValue() + 1, suffix);
  const std::string text = fmt::format("{}{}", value.getSExtValue(), suffix);
  return value.isNegative() ? "(" + text + ")" : text;
}

} // namespace

std::string identifier(StringRef text) {
  std::string name;
  bool newWord = false;
  for (const char c : text.take_front(kLongestName)) {
    if (!llvm::isAlnum(c))
      newWord = true;
    else if (name.empty() && llvm::isAlpha(c))
      name += llvm::toLower(c);
    else if (!name.empty())
      name += newWord ? llvm::toUpper(c) : c;
    newWord &= !llvm::isAlnum(c);
  }
  return StringRef(name).starts_with("cuda") ? "my" + name : name; // CUDA's macros begin so
}

std::string cppType(Type type) {
  if (auto tile = dyn_cast<tile::TileType>(type))
    return fmt::format("Tile<{}, {}, {}>", cppType(tile.getElementType()), tile.getRows(),
                       tile.getColumns());
  if (auto code = dyn_cast<tile::CodeType>(type))
    return fmt::format("Coded<{}, {}, {}, {}, {}, {}, {}>", cppType(code.getNumber()),
                       cppType(code.getStored()), code.getBits(), code.getWidth(), code.getGroup(),
                       cppType(code.getScale()), code.getRowBytes());
  if (isa<tile::SlotType>(type)) return "Slot";
  if (attn::isHalf(type)) return type.isF16() ? "f16" : "bf16";
  if (type.isF32()) return "float";
  if (isa<FloatType>(type)) return isa<Float8E4M3FNType>(type) ? "e4m3" : "e5m2";
  if (type.isInteger(8)) return type.isUnsignedInteger() ? "u8" : "i8";
  if (type.isInteger(1)) return "bool";
  return type.isInteger(32) ? "int" : "i64";
}

void Source::append(StringRef line) {
  const size_t indent = 2 * (scopes_.size() - 1);
  const StringRef continuation = line.starts_with("//") ? "// " : "    ";
  for (bool first = true; !line.empty() || first; first = false) {
    size_t cut = line.size();
    if (indent + line.size() + (first ? 0 : 4) > kLineWidth && indent < kLineWidth / 2)
      if (const size_t comma = line.take_front(kLineWidth - indent - 3).rfind(", ");
          comma != StringRef::npos)
        cut = comma + 1;
    if (cut != 0)
      text_.append(indent, ' ').append(first ? "" : continuation).append(line.take_front(cut));
    text_ += '\n';
    line = line.drop_front(cut).ltrim();
  }
}

void Source::close(StringRef text) {
  scopes_.pop_back();
  append(text);
  if (text.ends_with("{")) scopes_.emplace_back();
}

void Source::adopt(ArrayRef<std::string> names) {
  for (const std::string& name : names) {
    scopes_.end()[-2].erase(name);
    scopes_.back().insert(name);
  }
}

std::string Source::fresh(StringRef wanted) {
  const std::string stem = identifier(wanted).empty() ? "t" : identifier(wanted);
  auto isTaken = [&](StringRef name) {
    return isOfTheLanguage(name) || (vocabulary_ != nullptr && vocabulary_->contains(name)) ||
           llvm::any_of(scopes_,
                        [&](const llvm::StringSet<>& scope) { return scope.contains(name); });
  };
  const char* mark = vocabulary_ == nullptr ? "_" : "";
  std::string name = stem + mark;
  for (int n = 2; isTaken(name); ++n) name = stem + std::to_string(n) + mark;
  scopes_.back().insert(name);
  return name;
}

void Source::addWordsTo(Vocabulary& vocabulary) const {
  for (const StringRef line : llvm::split(text_, '\n'))
    for (StringRef code = line.split("//").first; !code.empty();) {
      const StringRef gap = code.take_until(isInWord);
      const StringRef word = code.drop_front(gap.size()).take_while(isInWord);
      if (!gap.ends_with(".")) vocabulary.insert(word); // no variable hides a member
      code = code.drop_front(gap.size() + word.size());
    }
}

std::string Source::declare(Value value, StringRef fallback) {
  return texts_[value] = fresh(nameOf(value).empty() ? fallback : nameOf(value));
}

std::string Source::operand(Value value) const {
  if (APFloat real(0.0F); matchPattern(value, m_ConstantFloat(&real)))
    return floatLiteral(real.convertToFloat());
  if (APInt whole; matchPattern(value, m_ConstantInt(&whole))) return integerLiteral(whole);
  return texts_.lookup(value);
}

std::string Source::operator[](Value value) const {
  const std::string text = operand(value);
  return text.starts_with('(') ? text.substr(1, text.size() - 2) : text;
}

std::string Source::list(ValueRange values) const {
  return llvm::join(llvm::map_range(values, [&](Value value) { return (*this)[value]; }), ", ");
}

} // namespace attnc
