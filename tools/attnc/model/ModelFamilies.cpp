#include "tools/attnc/model/ModelFamilies.h"

#include "runtime/Json.h"

#include <fmt/format.h>
#include <llvm/ADT/StringExtras.h>

namespace attnc::cli {
namespace {

using llvm::StringRef;
using llvm::json::Object;
using llvm::json::Value;

constexpr llvm::StringLiteral kFamilies =
#include "families.inc"
    ;

Value valueOf(StringRef text) { return llvm::cantFail(llvm::json::parse(text)); }

/// A path is a field's name, or that of a field in a field, as in "attn_config.alibi".
const Value* valueAt(const Object& config, StringRef path) {
  const auto [outer, inner] = path.split('.');
  if (inner.empty()) return config.get(outer);
  const Object* nested = config.getObject(outer);
  return nested == nullptr ? nullptr : nested->get(inner);
}

std::string lastNameIn(StringRef path) { return path.substr(path.rfind('.') + 1).str(); }

void addTerm(ModelFamily& family, StringRef term) {
  const std::string name = term.take_front(term.find_first_of("=:!>")).str();
  StringRef rest = term.drop_front(name.size());
  if (!name.empty() && rest.consume_front(">")) {
    family.aliases.emplace_back(name, rest);
  } else if (rest.consume_front(">")) {
    family.mayBeFlat = rest.consume_front(">");
    family.inner = rest;
  } else if (rest.consume_front("==")) {
    family.pinned[name] = valueOf(rest);
  } else if (rest.consume_front("!=")) {
    family.barred[name] = valueOf(rest);
  } else if (rest.consume_front(":")) {
    family.implied[name] = valueOf(rest);
  } else {
    family.reads.push_back(name);
    if (rest == "!") family.required.push_back(name);
    if (rest.consume_front("=")) family.defaults[lastNameIn(name)] = valueOf(rest);
  }
}

bool isSame(const Value& a, const Value& b) {
  const auto isOff = [](const Value& value) {
    const llvm::json::Array* items = value.getAsArray();
    return value.getAsNull() || value == false || (items != nullptr && items->empty());
  };
  if (isOff(a)) return isOff(b);
  return a.getAsNumber() ? a.getAsNumber() == b.getAsNumber() : a == b;
}

} // namespace

Object ModelFamily::fieldsIn(const Object& config) const {
  Object fields = implied;
  for (const std::string& field : reads)
    if (const Value* value = valueAt(config, field)) fields[lastNameIn(field)] = *value;
  for (const auto& [alias, field] : aliases)
    if (const Value* value = config.get(alias)) fields[field] = *value;
  return fields;
}

std::string ModelFamily::doubtAbout(const Object& config) const {
  for (const std::string& field : required)
    if (const Value* value = valueAt(config, field); value == nullptr || value->getAsNull())
      return fmt::format("a '{}' is verified only with '{}' in its config", name, field);
  for (const auto& [field, wanted] : pinned)
    if (const Value* value = valueAt(config, field); value != nullptr && !isSame(*value, wanted))
      return fmt::format("a '{}' is verified only where '{}' is {}, and here it is {}", name,
                         field.str(), jsonText(wanted), describe(*value));
  for (const auto& [field, unwanted] : barred)
    if (const Value* value = valueAt(config, field); value != nullptr && isSame(*value, unwanted))
      return fmt::format("a '{}' isn't verified where '{}' is {}", name, field.str(),
                         describe(*value));
  return {};
}

std::optional<ModelFamily> findFamily(StringRef modelType) {
  std::optional<ModelFamily> family;
  for (const StringRef line : llvm::split(kFamilies, '\n')) {
    const auto [name, terms] = line.split(' ');
    if (family && !name.empty()) break;
    if (!name.empty() && name != "#" && name == modelType) family = {.name = name.str()};
    if (!family) continue;
    for (const StringRef term : llvm::split(terms, ' '))
      if (!term.empty()) addTerm(*family, term);
  }
  return family;
}

} // namespace attnc::cli
