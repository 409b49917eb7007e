// A library that is opened at run time and never closed.
#pragma once

#include "compiler/Error.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <string>
#include <utility>

namespace attnc {

class SharedLibrary {
public:
  /// `remedy` ends the message of each Error (Unavailable) that this throws.
  SharedLibrary(std::string path, std::string remedy)
      : path_(std::move(path)), remedy_(std::move(remedy)),
        handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr)
      throw Error(Error::Kind::Unavailable, fmt::format("can't load {}; {}", dlerror(), remedy_));
  }

  template <typename Function> void find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (function == nullptr)
      throw Error(Error::Kind::Unavailable,
                  fmt::format("{} is too old: it has no {}; {}", path_, name, remedy_));
  }

private:
  std::string path_;
  std::string remedy_;
  void* handle_;
};

/// The file that holds the code at `address`, or nothing.
inline std::string libraryHolding(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

} // namespace attnc
