// What the compiler and NVRTC make, as the bytes that the disk cache stores.
#pragma once

#include "compiler/Compiler.h"
#include "runtime/cuda/Nvrtc.h"

#include <string>
#include <string_view>

namespace attnc {

std::string archive(const EmittedCode& code);
std::string archive(const Binary& binary);

/// False, with the value unspecified, if `bytes` is not one whole archive.
bool restore(std::string_view bytes, EmittedCode& code);
bool restore(std::string_view bytes, Binary& binary);

} // namespace attnc
