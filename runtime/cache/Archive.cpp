// Fields go in order, with no names: a cache is rebuilt when they change. Parsing a bundle's JSON
// in their place would make a warm start up to a third slower.
#include "runtime/cache/Archive.h"

#include "runtime/PlanFields.h"

#include <type_traits>

namespace attnc {
namespace {

template <typename T>
concept Plain = std::is_arithmetic_v<T> || std::is_enum_v<T>;

struct Schema : PlanFields {
  using PlanFields::fields;

  static void fields(EmittedCode& code, const auto& visit) {
    auto& [cuda, plan] = code;
    visit("cuda", cuda), visit("plan", plan);
  }
  static void fields(Binary& binary, const auto& visit) {
    auto& [ptx, cubin, log, maker, version] = binary;
    visit("ptx", ptx), visit("cubin", cubin), visit("log", log), visit("maker", maker);
    visit("version", version);
  }
};

/// Hands a struct's fields to a Writer or a Reader.
template <typename T> void visitFields(const T& value, auto& visit) {
  Schema::fields(const_cast<T&>(value), [&](const char*, auto& field) { visit(field); });
}

struct Writer {
  std::string bytes;

  template <typename T> void operator()(const T& value) {
    if constexpr (Plain<T>)
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    else
      visitFields(value, *this);
  }
  void operator()(const std::string& text) {
    (*this)(text.size());
    bytes += text;
  }
  template <typename T> void operator()(const std::optional<T>& value) {
    (*this)(value.has_value());
    if (value) (*this)(*value);
  }
  template <typename T> void operator()(const std::vector<T>& values) {
    (*this)(values.size());
    for (const T& value : values) (*this)(value);
  }
};

struct Reader {
  std::string_view rest;
  bool failed = false;

  std::string_view take(std::size_t count) {
    failed = failed || count > rest.size();
    if (failed) return {};
    const std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  }
  template <typename T> T next() {
    T value{};
    (*this)(value);
    return value;
  }

  template <typename T> void operator()(T& value) {
    if constexpr (Plain<T>)
      take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    else
      visitFields(value, *this);
  }
  void operator()(bool& value) { value = next<char>() != 0; }
  void operator()(std::string& text) { text = take(next<std::size_t>()); }
  template <typename T> void operator()(std::optional<T>& value) {
    value = next<bool>() ? std::optional(next<T>()) : std::nullopt;
  }
  template <typename T> void operator()(std::vector<T>& values) {
    values.clear();
    for (auto count = next<std::size_t>(); count > 0 && !failed; --count)
      values.push_back(next<T>());
  }
};

std::string write(const auto& value) {
  Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

bool read(std::string_view bytes, auto& value) {
  Reader reader{bytes};
  reader(value);
  return !reader.failed && reader.rest.empty();
}

} // namespace

std::string archive(const EmittedCode& code) { return write(code); }
std::string archive(const Binary& binary) { return write(binary); }
bool restore(std::string_view bytes, EmittedCode& code) { return read(bytes, code); }
bool restore(std::string_view bytes, Binary& binary) { return read(bytes, binary); }

} // namespace attnc
