// What every function of the C API does at its edge: check its pointers, and let nothing throw.
#pragma once

#include "compiler/Refuse.h"
#include "compiler/Signature.h"
#include "runtime/bundle/Request.h"

#include <attnc/attnc.h>

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>

struct attnc_graph {
  attnc::KernelRequest request;
  std::string fileName;
  std::string text = attnc::textOf(request, fileName);
};

namespace attnc::api {

/// Keeps the message of the exception in flight for attnc_last_error, and gives its status.
attnc_status reportFailure() noexcept;

template <typename Body> attnc_status guarded(const Body& body) noexcept {
  try {
    body();
    return ATTNC_OK;
  } catch (...) {
    return reportFailure();
  }
}

template <typename T> T& required(T* pointer, const char* name) {
  if (pointer == nullptr) refuse("'{}' is null", name);
  return *pointer;
}

/// The place for a new handle, which stays null on failure.
template <typename T> T*& resultIn(T** pointer, const char* name) {
  return required(pointer, name) = nullptr;
}

/// A size beyond this is a mistake, and not a later version's.
constexpr std::size_t kLargestStruct = 4096;

/// Reads a size-versioned struct. `firstSize` is where its fields ended in the first release.
/// Fields that the caller's version lacks are zero, and those that this version lacks must be.
template <typename T> T readVersioned(const T* given, std::size_t firstSize, const char* name) {
  const std::size_t size = required(given, name).struct_size;
  if (size < firstSize || size > kLargestStruct)
    refuse("{}->struct_size is {}; set it to the struct's sizeof, {}", name, size, sizeof(T));
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (size > sizeof(T) && std::any_of(bytes + sizeof(T), bytes + size, std::identity()))
    refuse("'{}' sets a field that attnc {} doesn't have; update the library", name,
           attnc_version());
  T value{};
  std::memcpy(&value, given, std::min(size, sizeof(T)));
  return value;
}

#define ATTNC_END_OF(type, field) (offsetof(type, field) + sizeof(type::field))

/// Nothing, for a type that no graph can have.
std::optional<DType> typeOf(attnc_dtype type);

attnc_dtype dlpackOf(DType type);

std::string describe(attnc_dtype type);

} // namespace attnc::api
