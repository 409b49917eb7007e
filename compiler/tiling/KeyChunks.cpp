#include "compiler/tiling/KeyChunks.h"

using namespace mlir;

namespace attnc {
namespace {

// From 4 on, a chunk's number is the exponent and the first two bits of a float, less a constant.
constexpr int64_t kEven = 4, kFraction = 1 << 21, kBias = 512;
constexpr int64_t kMostExact = (1 << 24) - 1;

} // namespace

Value KeyChunks::chunkOf(Builder& b, Value key) const {
  const Value units = b.min(b.div(key, b.i32(shortest)), b.i32(kMostExact));
  const Value bits =
      b.fold<arith::BitcastOp>(b.getI32Type(), b.fold<arith::SIToFPOp>(b.getF32Type(), units));
  return b.select(b.less(units, b.i32(kEven)), units, b.add(b.div(bits, b.i32(kFraction)), -kBias));
}

Value KeyChunks::startOf(Builder& b, Value chunk) const {
  const Value real =
      b.fold<arith::BitcastOp>(b.getF32Type(), b.mul(b.add(chunk, kBias), kFraction));
  return b.mul(
      b.select(b.less(chunk, b.i32(kEven)), chunk, b.fold<arith::FPToSIOp>(b.getI32Type(), real)),
      shortest);
}

} // namespace attnc
