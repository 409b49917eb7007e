// What CUDA C++ has built in, as far as the kernels use it. Anything else fails to compile.
#pragma once

#include "tests/simulator/Instructions.h"

#define threadIdx sim::threadIndex()
#define blockIdx sim::blockIndex()
#define blockDim sim::blockSize()
#define gridDim sim::gridSize()

// Each is one access to memory, which must be aligned.
using float2 = float __attribute__((ext_vector_type(2)));
using float4 = float __attribute__((ext_vector_type(4)));
using int4 = int __attribute__((ext_vector_type(4)));
using uint2 = unsigned __attribute__((ext_vector_type(2)));
using uint4 = unsigned __attribute__((ext_vector_type(4)));

extern "C" {
float exp2f(float), log2f(float), tanhf(float), sinf(float), cosf(float), erff(float);
float sqrtf(float), fabsf(float), floorf(float), ceilf(float), rintf(float);
float fminf(float, float), fmaxf(float, float), powf(float, float), fmaf(float, float, float);
double rint(double);
}

template <class A, class B> auto min(A a, B b) {
  using Common = decltype(a + b);
  return Common(b) < Common(a) ? Common(b) : Common(a);
}
template <class A, class B> auto max(A a, B b) {
  using Common = decltype(a + b);
  return Common(b) > Common(a) ? Common(b) : Common(a);
}
template <class T> T abs(T x) { return x < 0 ? -x : x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __float2int_rn(float x) { return int(rintf(x)); }
inline long long __double2ll_rn(double x) { return (long long)rint(x); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  return sim::permute(a, b, selector & 0x7777);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (sim::u64(high) << 32 | low) >> shift % 32;
}

inline void __trap() { sim::trap(); }
inline unsigned __cvta_generic_to_shared(const void*) { return sim::kSharedBase; }
inline void __syncthreads() { sim::barrierSync(0, 0); }
inline void __threadfence() {} // one thread runs at a time
inline void __syncwarp() { sim::ballot(false); }

// The kernels name only whole warps.
inline unsigned __ballot_sync(unsigned lanes, bool vote) {
  if (lanes != ~0U) sim::trap();
  return sim::ballot(vote);
}
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }
inline bool __all_sync(unsigned lanes, bool vote) { return !__any_sync(lanes, !vote); }
template <class T> T __shfl_sync(unsigned lanes, T x, unsigned lane) {
  if (lanes != ~0U) sim::trap();
  sim::u64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = sim::shuffle(bits, lane % 32);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
template <class T> T __shfl_xor_sync(unsigned lanes, T x, unsigned flipped) {
  return __shfl_sync(lanes, x, threadIdx.x ^ flipped);
}
template <class T> T __shfl_up_sync(unsigned lanes, T x, unsigned by) {
  return __shfl_sync(lanes, x, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}
inline int __reduce_max_sync(unsigned lanes, int x) {
  for (unsigned flipped = 1; flipped < 32; flipped *= 2)
    x = max(x, __shfl_xor_sync(lanes, x, flipped));
  return x;
}
inline unsigned __reduce_add_sync(unsigned lanes, unsigned x) {
  for (unsigned flipped = 1; flipped < 32; flipped *= 2) x += __shfl_xor_sync(lanes, x, flipped);
  return x;
}

namespace sim {

/// One thread runs at a time, so any update is atomic.
template <class T> T replace(T* word, T next) {
  const T old = *word;
  *word = next;
  return old;
}

inline void addShared(u32 address, u32 x) {
  u32 word = 0;
  loadShared({&word}, address);
  word += x;
  storeShared(address, {&word});
}

/// As an instruction with `.ftz` takes and gives it.
inline float flushed(float x) { return fabsf(x) < 0x1p-126F ? 0 * x : x; }

inline u32 pairOf(Type type, float high, float low) {
  return encode(type, high) << (type == Type::e4m3 ? 8 : 16) | encode(type, low);
}
inline u32 fmaOfPairs(Type type, u32 a, u32 b, u32 c) {
  const auto at = [&](int bit) {
    return fmaf(decode(type, a >> bit), decode(type, b >> bit), decode(type, c >> bit));
  };
  return pairOf(type, at(16), at(0));
}

inline u32 extremesOfPairs(Type type, u32 a, u32 b, bool greatest) {
  const auto at = [&](int bit) {
    const float x = decode(type, a >> bit), y = decode(type, b >> bit);
    const bool isLess = x < y || (x == y && __builtin_signbit(x));
    return x != x || y != y ? x + y : isLess == greatest ? y : x;
  };
  return pairOf(type, at(16), at(0));
}

/// `lop3`: each bit of the result is the bit of `table` that those of a, b and c number.
inline u32 lookUpBits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (u32 row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

/// `mov` between a register and its halves.
template <int Half, class Whole> void move(Whole& whole, u64 low, u64 high) {
  whole = high << Half | low;
}
template <int Half> void move(u16& low, u16& high, u32 whole) { low = whole, high = whole >> Half; }

template <class T> T parameter(void* const* parameters, u32 index) {
  T value;
  copyParameter(&value, parameters, index, sizeof value);
  return value;
}

template <class T, T... Numbers> struct Sequence {};
template <class... Parameters, u32... Numbers>
void call(void (*kernel)(Parameters...), void* const* parameters, Sequence<u32, Numbers...>) {
  kernel(parameter<Parameters>(parameters, Numbers)...);
}
template <class... Parameters> void call(void (*kernel)(Parameters...), void* const* parameters) {
  call(kernel, parameters, __make_integer_seq<Sequence, u32, sizeof...(Parameters)>());
}

} // namespace sim

template <class T> T atomicAdd(T* word, T x) { return sim::replace(word, *word + x); }
template <class T> T atomicOr(T* word, T x) { return sim::replace(word, *word | x); }
template <class T> T atomicMax(T* word, T x) { return sim::replace(word, max(*word, x)); }
