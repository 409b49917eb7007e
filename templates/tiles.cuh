// ---- Scalars ------------------------------------------------------------------------------------

#pragma nv_diag_suppress 177, 549,                                                                 \
    550 // names that go unused, and accumulators that start as garbage

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct f16;
struct bf16;
using i8 = signed char;
struct e4m3;
struct e5m2;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;
template <class T> constexpr bool kIsByte = kSame<T, i8> || kSame<T, e4m3> || kSame<T, e5m2>;
// Of an operand of a matmul: the columns in a panel of shared memory, and in one instruction.
template <class T> constexpr int kPanel = kIsByte<T> ? 128 : kSame<T, float> ? 32 : 64;
template <class T> constexpr int kStep = kPanel<T> / 4;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

INLINE int laneIndex() { return threadIdx.x % 32; }
// This warp's place among the kRoleWarps that share each tile.
INLINE int warpInRole() { return threadIdx.x / 32 % kRoleWarps; }

// Tells the compiler that x is the same in every lane, so it may live in a uniform register.
INLINE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

#define APPROXIMATE(name, instruction)                                                             \
  INLINE float name(float x) {                                                                     \
    float y;                                                                                       \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));                                                \
    return y;                                                                                      \
  }
APPROXIMATE(fastExp2, "ex2.approx.ftz.f32")
APPROXIMATE(fastLog2, "lg2.approx.ftz.f32")
APPROXIMATE(fastReciprocal, "rcp.approx.ftz.f32")
APPROXIMATE(fastSqrt, "sqrt.approx.f32")
APPROXIMATE(fastTanh, "tanh.approx.f32")
INLINE float fastExp(float x) { return fastExp2(x * 1.44269504f); }
INLINE float fastLog(float x) { return __fmul_rn(fastLog2(x), 0.693147181f); }
INLINE float infinity() { return __int_as_float(0x7f800000); }

// These have no branches, unlike powf, sinf and cosf, and are good to a few parts in a million.
INLINE float fastPow(float x, float y) {
  const float u = fabsf(x) - 1, far = fastLog2(fabsf(x));
  const float near =
      u *
      fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.288539f, -0.360674f), 0.480898f), -0.7213475f), 1.442695f);
  const float size = fastExp2((y == 0) | (u == 0) ? 0 : y * (fabsf(u) < 0.0625f ? near : far));
  const float sign = floorf(y) != y ? infinity() * 0 : floorf(0.5f * y) != 0.5f * y ? -1 : 1;
  return size * (x < 0 ? sign : 1);
}
APPROXIMATE(nearSin, "sin.approx.f32")
APPROXIMATE(nearCos, "cos.approx.f32")
INLINE float lessWholeTurns(float x) {
  const float turns = rintf(x * 0.159154943f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}
INLINE float fastCos(float x) { return nearCos(lessWholeTurns(x)); }
INLINE float fastSin(float x) {
  x = lessWholeTurns(x);
  return fabsf(x) < 0.125f ? fmaf(x * x * x, -1.0f / 6, x) : nearSin(x);
}

// `/` and sqrtf call subroutines, and a few hundred calls take ptxas minutes. These correct an
// approximation by its residual instead. They round as those do, but for one result in a million,
// and never where it is exact.
INLINE float roughQuotient(float a, float b) {
  float q;
  asm("div.full.f32 %0, %1, %2;" : "=f"(q) : "f"(a), "f"(b));
  return q;
}
INLINE float corrected(float rough, float residual, float slope) {
  const float step = roughQuotient(residual, slope);
  return step == step && step != 0 ? rough + step : rough;
}
INLINE float quotientOf(float a, float b) {
  const float q = roughQuotient(a, b);
  return fabsf(q) == infinity() ? q : corrected(q, fmaf(-q, b, a), b);
}
INLINE float rootOf(float x) {
  const float y = fastSqrt(x);
  return corrected(y, fmaf(-y, y, x), 2 * y);
}

// Unlike fminf and fmaxf, these pass NaN on.
#define EXTREMUM(name, instruction)                                                                \
  INLINE float name(float a, float b) {                                                            \
    float y;                                                                                       \
    asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));                                    \
    return y;                                                                                      \
  }
EXTREMUM(minimumOf, "min.NaN.f32")
EXTREMUM(maximumOf, "max.NaN.f32")

template <class T> INLINE T floorDivide(T a, T b) { return a / b - (a % b != 0 && (a ^ b) < 0); }
template <class T> INLINE T floorRemainder(T a, T b) {
  const T rest = a % b;
  return rest != 0 && (rest ^ b) < 0 ? rest + b : rest;
}
template <class T> INLINE T ceilDivide(T a, T b) { return a / b + (a % b != 0 && (a ^ b) >= 0); }

// The key and the counter, through the finalizer of MurmurHash3.
INLINE int randomOf(int key, int counter) {
  u32 x = key ^ (counter + 1u) * 0x9e3779b9;
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return (x ^ x >> 16) >> 1;
}

// How a register holds the elements of each type: 16-bit floats go in pairs.
template <class T> struct Format {
  using Word = T;
  static constexpr bool kPaired = false;
};
#define PAIRED_FORMAT(type)                                                                        \
  template <> struct Format<type> {                                                                \
    using Word = u32;                                                                              \
    static constexpr bool kPaired = true;                                                          \
    static INLINE u32 pack(float low, float high) {                                                \
      u32 pair;                                                                                    \
      asm volatile("cvt.rn." #type "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));       \
      return pair;                                                                                 \
    }                                                                                              \
    static INLINE float unpack(u32 pair, int half) {                                               \
      if (kSame<type, bf16>) return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);        \
      float x;                                                                                     \
      asm("cvt.f32." #type " %0, %1;" : "=f"(x) : "h"(u16(pair >> 16 * half)));                    \
      return x;                                                                                    \
    }                                                                                              \
  };
PAIRED_FORMAT(f16)
PAIRED_FORMAT(bf16)

template <class T> INLINE float roundedTo(float x) {
  return Format<T>::unpack(Format<T>::pack(x, 0), 0);
}

// ---- Tiles in registers -------------------------------------------------------------------------

// A tile lies as the
// tensor cores leave an accumulator. Of each 16 rows of its warp, a thread has rows lane / 4 and
// lane / 4 + 8; of each 8 columns, 2 * (lane % 4) and the next. A tile of 1 or 4 columns has one
// value a row in each thread. Below, r and c count a thread's own rows and columns.

INLINE int rowOf(int r) {
  return r / 2 * 16 * kRoleWarps + warpInRole() * 16 + r % 2 * 8 + laneIndex() / 4;
}
// Add firstColumn(), which differs from lane to lane. A kernel with no matmul may share its columns
// out in longer runs.
template <int Run = 2> INLINE int columnOf(int c) { return c / Run * 4 * Run + c % Run; }
template <int Run = 2> INLINE int firstColumn() { return laneIndex() % 4 * Run; }

template <class T, int Rows, int Columns> struct Tile {
  static constexpr int R = Rows == 1 ? 1 : Rows / kRoleWarps / 8;
  static constexpr int C = Columns <= 4 ? 1 : Columns / 4;
  static constexpr int kWords = R * C / (kIsByte<T> ? 4 : Format<T>::kPaired ? 2 : 1);
  typename Format<T>::Word x[kWords];

  // A size of 1 broadcasts.
  static INLINE int index(int r, int c) {
    if constexpr (R == 1)
      return C == 1 ? 0 : c;
    else if constexpr (C == 1)
      return r;
    else
      return r / 2 * 2 * C + c / 2 * 4 + r % 2 * 2 + c % 2;
  }
  INLINE auto at(int r, int c) const {
    if constexpr (Format<T>::kPaired)
      return Format<T>::unpack(x[index(r, c) / 2], c % 2);
    else
      return x[index(r, c)];
  }
  // Sets columns c, which is even, and c + 1.
  template <class U> INLINE void set(int r, int c, U first, U second) {
    const int i = index(r, c);
    if constexpr (kIsByte<T>) {
      u32& word = x[i / 8 * 2 + r % 2];
      const u16 pair = Format<T>::pack(first, second);
      word = c % 4 == 0 ? pair : Format<T>::join(word, pair);
    } else if constexpr (Format<T>::kPaired)
      x[i / 2] = Format<T>::pack(first, second);
    else
      x[i] = first, x[i + 1] = second;
  }
};

template <class Out> INLINE Out filled(float value) {
  Out out;
  UNROLL for (int i = 0; i < Out::kWords; ++i)
    out.x[i] = value;
  return out;
}

template <class Out, int Run = 2> INLINE Out iota(int first) {
  Out out;
  UNROLL for (int i = 0; i < Out::kWords; ++i)
    out.x[i] = Out::C == 1 ? first + rowOf(i) : first + firstColumn<Run>() + columnOf<Run>(i);
  return out;
}

template <class Out, class F, class... In> INLINE Out map(F f, const In&... in) {
  Out out;
  UNROLL for (int i = 0; i < Out::R * ((Out::C + 1) / 2); ++i) {
    const int r = i % Out::R, c = i / Out::R * 2;
    if constexpr (Out::C == 1)
      out.x[r] = f(in.at(r, 0)...);
    else
      out.set(r, c, f(in.at(r, c)...), f(in.at(r, c + 1)...));
  }
  return out;
}

// Also adds each thread's values, before they are rounded, to its partial row sums.
template <class Out, class Sums, class F, class... In>
INLINE Out mapAndSum(Sums& sums, F f, const In&... in) {
  Out out;
  UNROLL for (int i = 0; i < Out::R * Out::C / 2; ++i) {
    const int r = i % Out::R, c = i / Out::R * 2;
    const float first = f(in.at(r, c)...), second = f(in.at(r, c + 1)...);
    sums.x[r] += first + second;
    out.set(r, c, first, second);
  }
  return out;
}

template <class Out, int Column, class In> INLINE Out columnsOf(const In& in) {
  constexpr int kGroups = Out::R / 2, kIn = In::kWords / kGroups, kOut = Out::kWords / kGroups;
  constexpr int kFirst = kIn * (Column / 4) / In::C;
  Out out;
  UNROLL for (int i = 0; i < Out::kWords; ++i)
    out.x[i] = in.x[i / kOut * kIn + kFirst + i % kOut];
  return out;
}

// Word n of each of a row's four lanes goes to lane n.
template <class Word> INLINE void transposeInQuad(Word* x) {
  UNROLL for (int lanes = 1; lanes <= 2; lanes *= 2) {
    const bool upper = laneIndex() & lanes;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & lanes) continue;
      const Word other = __shfl_xor_sync(~0u, upper ? x[i] : x[i + lanes], lanes);
      x[i] = upper ? other : x[i], x[i + lanes] = upper ? x[i + lanes] : other;
    }
  }
}

template <bool PropagateNan = false, int Rows, int Columns>
INLINE Tile<float, Rows, 1> rowMax(const Tile<float, Rows, Columns>& in) {
  auto larger = [](float a, float b) { return PropagateNan ? maximumOf(a, b) : fmaxf(a, b); };
  Tile<float, Rows, 1> out;
  UNROLL for (int r = 0; r < out.R; ++r) {
    float even = in.at(r, 0), odd = in.at(r, 1);
    UNROLL for (int c = 2; c < in.C; c += 2) {
      even = larger(even, in.at(r, c));
      odd = larger(odd, in.at(r, c + 1));
    }
    float largest = larger(even, odd);
    largest = larger(largest, __shfl_xor_sync(~0u, largest, 1));
    out.x[r] = larger(largest, __shfl_xor_sync(~0u, largest, 2));
  }
  return out;
}

template <int Rows, int Columns>
INLINE Tile<float, Rows, 1> rowSum(const Tile<float, Rows, Columns>& in) {
  Tile<float, Rows, 1> out;
  UNROLL for (int r = 0; r < out.R; ++r) {
    float sum = in.at(r, 0);
    UNROLL for (int c = 1; c < in.C; ++c)
      sum += in.at(r, c);
    sum += __shfl_xor_sync(~0u, sum, 1);
    out.x[r] = sum + __shfl_xor_sync(~0u, sum, 2);
  }
  return out;
}

// Over this warp's rows.
template <class In> INLINE bool anyOf(const In& in) {
  bool mine = false;
  UNROLL for (int i = 0; i < In::kWords; ++i)
    mine |= in.x[i];
  return __any_sync(~0u, mine);
}

template <class In> INLINE bool mostOf(const In& in) {
  int count = 0;
  UNROLL for (int i = 0; i < In::kWords; ++i)
    count += __popc(__ballot_sync(~0u, in.x[i]));
  return count > 16 * In::kWords;
}

// Each row's columns from its bound on (Tail), or before it, become `hidden`.
template <bool Tail, class In, class Bounds>
INLINE In hideColumns(In in, const Bounds& bounds, float hidden) {
  UNROLL for (int r = 0; r < In::R; ++r) {
    const int own = bounds.x[r] - firstColumn();
    UNROLL for (int c = 0; c < In::C; ++c)
      if ((columnOf(c) >= own) == Tail) in.x[In::index(r, c)] = hidden;
  }
  return in;
}
template <class In, class Bounds>
INLINE In keepFrom(const In& in, const Bounds& begins, float hidden) {
  return hideColumns<false>(in, begins, hidden);
}
template <class In, class Bounds>
INLINE In keepBefore(const In& in, const Bounds& ends, float hidden) {
  return hideColumns<true>(in, ends, hidden);
}
