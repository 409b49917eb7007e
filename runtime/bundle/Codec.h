// Structs as JSON with named fields, for files that later releases must read. A Schema has
// `fields(value, visit)` for each struct, `names(Enum)` for each enum, and `toText` and `fromText`
// for a type that is stored as one string. A field that a file lacks keeps its default, and one
// that the Schema lacks is refused.
#pragma once

#include "compiler/Refuse.h"
#include "compiler/Signature.h"
#include "runtime/Json.h"

#include <llvm/ADT/StringExtras.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace attnc {

/// In the order of the enum. The names are stored, so they never change.
using Names = std::vector<std::string_view>;

inline Names typeNames() {
  return {"f16", "bf16", "f32", "i32", "i64", "bool", "e4m3", "e5m2", "i8", "u8"};
}

template <typename Schema> class Codec {
public:
  using Value = llvm::json::Value;

  template <typename T> static Value encode(const T& value) {
    if constexpr (std::is_integral_v<T>) {
      return value;
    } else if constexpr (std::is_floating_point_v<T>) {
      return std::isfinite(value) ? Value(value) : Value(fmt::to_string(value));
    } else if constexpr (std::is_enum_v<T>) {
      return std::string(Schema::names(value).at(static_cast<std::size_t>(value)));
    } else if constexpr (requires { Schema::toText(value); }) {
      return Schema::toText(value);
    } else {
      llvm::json::Object object;
      Schema::fields(const_cast<T&>(value), [&](const char* name, const auto& field) {
        if (Value encoded = encode(field); encoded != nullptr) object[name] = std::move(encoded);
      });
      return object;
    }
  }
  static Value encode(const std::string& text) {
    return llvm::json::isUTF8(text) ? text : llvm::json::fixUTF8(text);
  }
  template <typename T> static Value encode(const std::optional<T>& value) {
    return value ? encode(*value) : nullptr;
  }
  template <typename T> static Value encode(const std::vector<T>& values) {
    llvm::json::Array array;
    for (const T& value : values) array.push_back(encode(value));
    return array;
  }

  /// Throws Error with the reason alone.
  template <typename T> static void decode(std::string_view name, const Value& json, T& value) {
    if constexpr (std::is_same_v<T, bool>) {
      value = *expect(json.getAsBoolean(), name, json, "true or false");
    } else if constexpr (std::is_integral_v<T>) {
      const std::int64_t number = *expect(json.getAsInteger(), name, json, "a whole number");
      expect(std::in_range<T>(number), name, json, "in range");
      value = static_cast<T>(number);
    } else if constexpr (std::is_floating_point_v<T>) {
      if (const auto text = json.getAsString(); !text || !llvm::to_float(*text, value))
        value = *expect(json.getAsNumber(), name, json, "a number");
    } else if constexpr (std::is_enum_v<T>) {
      const Names names = Schema::names(value);
      const auto found = std::ranges::find(names, textIn(name, json));
      expect(found != names.end(), name, json, "a value that this attnc knows");
      value = static_cast<T>(found - names.begin());
    } else if constexpr (requires { Schema::toText(value); }) {
      Schema::fromText(textIn(name, json), value);
    } else {
      decodeFields(*expect(json.getAsObject(), name, json, "an object"), value);
    }
  }
  static void decode(std::string_view name, const Value& json, std::string& text) {
    text = textIn(name, json);
  }
  template <typename T>
  static void decode(std::string_view name, const Value& json, std::optional<T>& value) {
    decode(name, json, value.emplace(T{}));
  }
  template <typename T>
  static void decode(std::string_view name, const Value& json, std::vector<T>& values) {
    for (const Value& item : *expect(json.getAsArray(), name, json, "a list"))
      decode(name, item, values.emplace_back());
  }

  template <typename T> static void decodeFields(const llvm::json::Object& object, T& value) {
    Names known;
    Schema::fields(value, [&](const char* name, auto& field) {
      known.emplace_back(name);
      if (const Value* given = object.get(name)) decode(name, *given, field);
    });
    for (const auto& entry : object)
      if (const std::string name = entry.first.str(); std::ranges::count(known, name) == 0)
        refuse("'{}' is no field that this attnc knows", printable(name));
  }

private:
  template <typename T>
  static T expect(T found, std::string_view name, const Value& json, std::string_view what) {
    if (!found) refuse("'{}' is {}, which is not {}", name, describe(json), what);
    return found;
  }

  static std::string_view textIn(std::string_view name, const Value& json) {
    return *expect(json.getAsString(), name, json, "a string");
  }
};

} // namespace attnc
