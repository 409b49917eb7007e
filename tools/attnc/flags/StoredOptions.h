// What an input file says about the standard graph that it is for.
#pragma once

#include "tools/attnc/flags/Options.h"
#include "tools/attnc/inputs/Safetensors.h"

namespace attnc::cli {

/// What the file calls an input: its own name, or else that name in another case or spelled out.
std::string storedName(const SafetensorsFile& file, const std::string& name);

bool has(const SafetensorsFile& file, const std::string& name);

/// The flags, with the shapes of the file's tensors, and the format of its keys, in place of what
/// they leave open. Refuses a flag that disagrees.
GraphOptions withShapesOf(const SafetensorsFile& file, GraphOptions options);

} // namespace attnc::cli
