// Typed access to the fields of a config. Models spell one field in many ways, so each look-up
// takes a list of names and uses the first that is there. A null counts as not there, and
// turns its default off.
#pragma once

#include "runtime/Json.h"
#include "tools/attnc/report/Messages.h"

#include "compiler/Signature.h"

#include <llvm/ADT/ArrayRef.h>
#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/SmallVector.h>

#include <cmath>
#include <optional>

namespace attnc::cli {

class ConfigFields {
public:
  using Names = llvm::ArrayRef<const char*>;

  explicit ConfigFields(const llvm::json::Object& object) : layers_{&object} {}

  /// These fields, but for those that `object` has.
  [[nodiscard]] ConfigFields under(const llvm::json::Object& object) const {
    ConfigFields fields = *this;
    fields.layers_.insert(fields.layers_.begin(), &object);
    return fields;
  }

  [[nodiscard]] bool has(Names names) const { return find(names).value != nullptr; }

  /// Whether the config spells the field out as null, which some code tells from leaving it out.
  [[nodiscard]] bool isNull(const char* name) const {
    for (const llvm::json::Object* object : layers_)
      if (const Value* value = object->get(name)) return value->getAsNull().has_value();
    return false;
  }

  /// As a value or as null.
  [[nodiscard]] bool isGiven(const char* name) const { return has({name}) || isNull(name); }

  [[nodiscard]] std::optional<std::int64_t> size(Names names) const {
    return read(names, fmt::format("a whole number from 1 to {}", kMaxSize),
                [](const Value& value) {
                  const auto number = value.getAsInteger();
                  return number && *number >= 1 && *number <= kMaxSize ? number : std::nullopt;
                });
  }

  /// As `size`, where zero or less means that there is none.
  [[nodiscard]] std::optional<std::int64_t> sizeUnlessOff(Names names) const {
    return isOff(names) ? std::nullopt : size(names);
  }

  [[nodiscard]] std::optional<double> positive(Names names) const {
    return read(names, "a number above 0", [](const Value& value) {
      const auto number = value.getAsNumber();
      return number && *number > 0 && std::isfinite(*number) ? number : std::nullopt;
    });
  }

  [[nodiscard]] std::optional<double> positiveUnlessOff(Names names) const {
    return isOff(names) ? std::nullopt : positive(names);
  }

  [[nodiscard]] std::optional<bool> flag(Names names) const {
    return read(names, "true or false", [](const Value& value) { return value.getAsBoolean(); });
  }

  /// Empty where the field is not a string.
  [[nodiscard]] llvm::StringRef text(Names names) const {
    const Value* value = find(names).value;
    return value == nullptr ? "" : value->getAsString().value_or("");
  }

  /// The strings in a list.
  [[nodiscard]] std::vector<std::string> texts(Names names) const {
    std::vector<std::string> result;
    if (const llvm::json::Array* items = array(names))
      for (const Value& item : *items)
        if (const auto string = item.getAsString()) result.push_back(string->str());
    return result;
  }

  [[nodiscard]] const llvm::json::Array* array(Names names) const {
    const Value* value = find(names).value;
    return value == nullptr ? nullptr : value->getAsArray();
  }

  [[nodiscard]] const llvm::json::Object* object(Names names) const {
    const Value* value = find(names).value;
    return value == nullptr ? nullptr : value->getAsObject();
  }

private:
  using Value = llvm::json::Value;
  struct Field {
    const char* name = nullptr;
    const Value* value = nullptr;
  };

  [[nodiscard]] Field find(Names names) const {
    for (const llvm::json::Object* object : layers_) {
      for (const char* name : names)
        if (const Value* value = object->get(name); value != nullptr && !value->getAsNull())
          return {name, value};
      if (llvm::any_of(names, [&](const char* name) {
            return object->get(name) != nullptr && layers_.back()->get(name) != nullptr;
          }))
        break;
    }
    return {};
  }

  [[nodiscard]] bool isOff(Names names) const {
    const Value* value = find(names).value;
    return value != nullptr && value->getAsNumber().value_or(1) <= 0;
  }

  template <typename Convert>
  std::invoke_result_t<Convert, const Value&> read(Names names, std::string_view wanted,
                                                   Convert convert) const {
    const Field field = find(names);
    if (field.value == nullptr) return std::nullopt;
    if (const auto result = convert(*field.value)) return result;
    refuse("'{}' is {}, and must be {}", field.name, describe(*field.value), wanted);
  }

  llvm::SmallVector<const llvm::json::Object*> layers_; ///< the defaults come last
};

} // namespace attnc::cli
