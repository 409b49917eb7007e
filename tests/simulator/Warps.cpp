// Instructions by which a warp's lanes trade values.
#include "tests/simulator/Machine.h"

#include <cstring>

namespace sim {
namespace {

struct Matrices {
  Registers registers;
  u32 address;
  bool transposed;
};

} // namespace

u64 shuffle(u64 bits, u32 lane) {
  struct Operands {
    u64 bits;
    u32 lane;
    u64 result;
  } own{bits, lane, 0};
  together(
      [](Warp& warp) {
        for (u32 lane = 0; lane < kLanes; ++lane) {
          auto& each = warp.operands<Operands>(lane);
          each.result = warp.operands<Operands>(each.lane).bits;
        }
      },
      &own);
  return own.result;
}

u32 ballot(bool vote) {
  u32 own = vote ? 1 : 0;
  together(
      [](Warp& warp) {
        u32 votes = 0;
        for (u32 lane = 0; lane < kLanes; ++lane) votes |= warp.operands<u32>(lane) << lane;
        for (u32 lane = 0; lane < kLanes; ++lane) warp.operands<u32>(lane) = votes;
      },
      &own);
  return own;
}

bool elect() {
  together([](Warp&) {}, nullptr);
  return thread().index % kLanes == 0;
}

// Lane 8 m + r names row r of matrix m. Lane 4 r + c has its columns 2 c and 2 c + 1.
void loadMatrices(Registers to, u32 address, bool transposed) {
  Matrices own{to, address, transposed};
  together(
      [](Warp& warp) {
        const auto& first = warp.operands<Matrices>(0);
        for (u32 m = 0; m < first.registers.size(); ++m) {
          std::array<std::array<u16, 8>, 8> x{};
          for (u32 r = 0; r < 8; ++r)
            std::memcpy(&x[r], block().shared.read(warp.operands<Matrices>(8 * m + r).address, 16),
                        16);
          for (u32 lane = 0; lane < kLanes; ++lane) {
            const u32 r = lane / 4, c = lane % 4 * 2;
            const std::array pair = first.transposed ? std::array{x[c][r], x[c + 1][r]}
                                                     : std::array{x[r][c], x[r][c + 1]};
            std::memcpy(warp.operands<Matrices>(lane).registers.begin()[m], &pair, 4);
          }
        }
      },
      &own);
}

u32 transposeMatrix(u32 pair) {
  const u32 lane = thread().index % kLanes, row = lane / 4;
  const auto from = [&](u32 column) {
    return shuffle(pair, 4 * column + row / 2) >> row % 2 * 16 & 0xffff;
  };
  const u32 low = from(lane % 4 * 2);
  return low | from(lane % 4 * 2 + 1) << 16;
}

void storeMatrices(u32 address, Registers from) {
  Matrices own{from, address, false};
  together(
      [](Warp& warp) {
        for (u32 m = 0; m < warp.operands<Matrices>(0).registers.size(); ++m)
          for (u32 lane = 0; lane < kLanes; ++lane) {
            char* row = block().shared.write(warp.operands<Matrices>(8 * m + lane / 4).address, 16);
            std::memcpy(row + lane % 4 * 4, warp.operands<Matrices>(lane).registers.begin()[m], 4);
          }
      },
      &own);
}

} // namespace sim
