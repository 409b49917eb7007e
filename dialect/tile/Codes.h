// Which codes a matmul can take from shared memory as they are. Free of MLIR.
#pragma once

#include <cstdint>

namespace attnc::tile {

/// A thread takes eighths of so many `columns`. Each must be whole pairs of bytes with one scale.
constexpr bool isReadInStretches(std::int64_t bits, std::int64_t group, std::int64_t columns) {
  return columns > 0 && columns * bits % 128 == 0 && group % (columns / 8) == 0;
}

} // namespace attnc::tile
