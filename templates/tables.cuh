// ---- Tables -------------------------------------------------------------------------------------

// A table doesn't change while a kernel runs, so these loads may be merged and moved. They must
// not use the read-only cache, though: a dependent launch overlaps the kernel that writes the
// table.
INLINE bool loadGlobal(const bool* address) {
  u32 x;
  asm("ld.global.u8 %0, [%1];" : "=r"(x) : "l"(address));
  return x != 0;
}
#define LOAD_GLOBAL(type, suffix, constraint)                                                      \
  INLINE type loadGlobal(const type* address) {                                                    \
    type x;                                                                                        \
    asm("ld.global." suffix " %0, [%1];" : "=" constraint(x) : "l"(address));                      \
    return x;                                                                                      \
  }
LOAD_GLOBAL(u16, "u16", "h")
LOAD_GLOBAL(int, "s32", "r")
LOAD_GLOBAL(float, "f32", "f")
LOAD_GLOBAL(i64, "s64", "l")

// What an empty table, whose strides are zero, reads as.
__device__ __align__(16) u32 emptyTable[4];

INLINE int clampIndex(int index, int size) { return max(min(index, size - 1), 0); }

template <class T, int Rank> INLINE const auto* firstElement(const View<T, Rank>& table) {
  return table.data ? table.data : reinterpret_cast<decltype(table.data)>(emptyTable);
}

template <class T, int Rank, class... Indices>
INLINE auto lookUp(const View<T, Rank>& table, Indices... indices) {
  const int at[]{indices...};
  auto* address = firstElement(table);
  UNROLL for (int axis = 0; axis < Rank; ++axis)
    address += u32(clampIndex(at[axis], table.sizes[axis])) * table.strides[axis];
  if constexpr (Format<T>::kPaired)
    return Format<T>::unpack(loadGlobal(address), 0);
  else
    return loadGlobal(address);
}

// From the tile scheduler's list, whose rows are whole runs of four. Those in one become one load.
template <int Column> INLINE int lookUpListed(const View<int, 2>& list, int row) {
  const int* address = firstElement(list) + u32(clampIndex(row, list.sizes[0])) * list.strides[0];
  u32 x[4];
  asm("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
      : "l"(address + Column / 4 * 4));
  return x[Column % 4];
}

// From an aligned tensor that is Width wide. It reads the whole run around the element, so that a
// thread's look-ups in one run become one load. A column out of range gives some other element.
template <int Run, int Width, class T>
INLINE float lookUpInRun(const View<T, 4>& table, int batch, int head, int row, int column) {
  constexpr int kPerWord = Format<T>::kPaired ? 2 : 1;
  constexpr int kWords = Run / kPerWord < 4 ? Run / kPerWord : 4, kRun = kWords * kPerWord;
  const int at[]{batch, head, row}, within = column & (kRun - 1);
  auto* address = firstElement(table);
  UNROLL for (int axis = 0; axis < 3; ++axis)
    address += u32(clampIndex(at[axis], table.sizes[axis])) * table.strides[axis];
  address += table.data ? min(u32(column - within), u32(Width - kRun)) : 0;
  u32 x[4];
  if constexpr (kWords == 1) asm("ld.global.u32 %0, [%1];" : "=r"(x[0]) : "l"(address));
  if constexpr (kWords == 2)
    asm("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(address));
  if constexpr (kWords == 4)
    asm("ld.global.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
        : "l"(address));
  u32 word = x[0];
  UNROLL for (int n = 1; n < kWords; ++n)
    word = within / kPerWord == n ? x[n] : word;
  if constexpr (kPerWord == 2)
    return Format<T>::unpack(word, within % 2);
  else
    return __uint_as_float(word);
}

// ---- Summaries of tables ------------------------------------------------------------------------
// A summary has an axis for each of its table's, counting cells, and a last one for the least and
// the greatest value in the cell. Where every cell is one integer, the table is its own summary.

template <class T> struct Bounds {
  T low, high;

  static INLINE Bounds everything() {
    constexpr T kMost = sizeof(T) == 1 ? 1 : ~0ull >> (65 - 8 * sizeof(T));
    return {T(sizeof(T) == 1 ? 0 : -kMost - 1), kMost};
  }
  INLINE void include(T least, T most) {
    low = least < low ? least : low;
    high = most > high ? most : high;
  }
};

// What a summary holds for an element. A float counts as its rank among all, so NaN lies beyond
// one of the infinities.
template <class T, class Element> INLINE auto rankOf(Element x) {
  if constexpr (Format<T>::kPaired) {
    return rankOf<float>(Format<T>::unpack(x, 0));
  } else if constexpr (kSame<T, float>) {
    const int bits = __float_as_int(x);
    return bits < 0 ? bits ^ 0x7fffffff : bits;
  } else {
    return x;
  }
}

template <class T, bool Greatest> INLINE u32 extremesOfPairs(u32 a, u32 b) {
  if constexpr (kSame<T, f16> && Greatest) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, f16> && !Greatest) asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, bf16> && Greatest) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, bf16> && !Greatest) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Calls `include` with enough of the runs' elements. Ranking each would take longer than reading
// it, so narrow ones are first compared a word at a time.
template <class T, int Runs, class Include>
INLINE void includeRuns(const u32 (&runs)[Runs][4], Include include) {
  using Element = typename Stored<T>::Element;
  u32 low = sizeof(Element) == 1 ? 0 : runs[0][0], high = runs[0][0];
  UNROLL for (int n = 0; n < 4 * Runs; ++n) {
    const u32 x = runs[n / 4][n % 4];
    if constexpr (sizeof(Element) == 1)
      low |= (x - 0x01010101) & ~x & 0x80808080, high |= x; // whether a byte is zero, and one isn't
    else if constexpr (sizeof(Element) == 2)
      low = extremesOfPairs<T, false>(low, x), high = extremesOfPairs<T, true>(high, x);
    else if constexpr (sizeof(Element) == 4)
      include(reinterpret_cast<const Element&>(x));
    else if (n % 2 == 0)
      include(x | i64(runs[n / 4][n % 4 + 1]) << 32);
  }
  if constexpr (sizeof(Element) == 1) include(low == 0), include(high != 0);
  if constexpr (sizeof(Element) == 2)
    include(low), include(low >> 16), include(high), include(high >> 16);
}

// Each Threads of a CTA's 128 take a cell: in runs of 16 bytes, where those are whole and aligned.
template <int Threads, int... Cell, class T, class Bound, int Rank>
INLINE void summarize(const View<T, Rank>& table, const View<Bound, Rank + 1>& summary) {
  using Element = typename Stored<T>::Element;
  constexpr int kCell[]{Cell...}, kLast = Rank - 1, kFull = 16 / sizeof(Element);
  constexpr int kRun = kCell[kLast] % kFull == 0 ? kFull : 1;
  const u32 thread = threadIdx.x % Threads;
  u32 cell = blockIdx.x * (128 / Threads) + threadIdx.x / Threads; // past the last, they start over
  Bound* target = summary.data;
  int first[Rank];
  UNROLL for (int axis = kLast; axis >= 0; cell /= summary.sizes[axis--]) {
    const int at = cell % summary.sizes[axis];
    first[axis] = at * kCell[axis];
    target += at * summary.strides[axis];
  }
  Bounds<Bound> bounds{Bounds<Bound>::everything().high, Bounds<Bound>::everything().low};
  const auto include = [&](Element x) { bounds.include(rankOf<T>(x), rankOf<T>(x)); };
  constexpr u32 kElements = (u64(Cell) * ...), kAtOnce = 8;
  const auto rowOfRun = [&](u32 n) {
    const Element* row = table.data;
    u32 rest = n / kCell[kLast];
    UNROLL for (int axis = kLast - 1; axis >= 0; rest /= kCell[axis--])
      row +=
          min(first[axis] + int(rest % kCell[axis]), table.sizes[axis] - 1) * table.strides[axis];
    return row;
  };
  const int width = table.sizes[kLast] - first[kLast];
  u64 starts = u64(table.data) / sizeof(Element) | min(width, kCell[kLast]);
  UNROLL for (int axis = 0; axis < kLast; ++axis)
    starts |= table.sizes[axis] > 1 ? table.strides[axis] : 0;
  if (kRun > 1 && table.strides[kLast] == 1 && starts % kRun == 0) {
    // With no branch among them, several loads are in flight. Room in the L1 would limit them.
    NO_UNROLL for (u32 base = thread * kRun; base < kElements; base += kAtOnce * Threads * kRun) {
      constexpr u32 kNeeded = (kElements + Threads * kRun - 1) / (Threads * kRun);
      u32 words[kNeeded < kAtOnce ? kNeeded : kAtOnce][4], n = base;
      UNROLL for (u32* const x : words) {
        asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                     : "l"(rowOfRun(n) + first[kLast] + min(int(n % kCell[kLast]), width - kRun)));
        n += Threads * kRun;
      }
      includeRuns<T>(words, include);
    }
  } else {
    _Pragma("unroll 8") for (u32 n = thread; n < kElements; n += Threads)
        include(loadGlobal(rowOfRun(n) + (first[kLast] + min(int(n % kCell[kLast]), width - 1)) *
                                             table.strides[kLast]));
  }
  UNROLL for (int lanes = Threads < 32 ? Threads / 2 : 16; lanes > 0; lanes /= 2)
    bounds.include(Bound(__shfl_xor_sync(~0u, +bounds.low, lanes)),
                   Bound(__shfl_xor_sync(~0u, +bounds.high, lanes)));
  if constexpr (Threads > 32) {
    __shared__ i64 ofWarps[8];
    if (laneIndex() == 0)
      ofWarps[threadIdx.x / 16] = bounds.low, ofWarps[threadIdx.x / 16 + 1] = bounds.high;
    __syncthreads();
    UNROLL for (int n = 2; n < 8; n += 2)
      bounds.include(ofWarps[n], ofWarps[n + 1]);
  }
  if (thread == 0 && cell == 0) target[0] = bounds.low, target[1] = bounds.high;
}

template <int Axis, int Rank, class T, int Axes>
INLINE void includeCells(Bounds<T>& bounds, const View<T, Axes>& summary, const T* address,
                         const int* counts) {
  if constexpr (Axis == Rank) {
    bounds.include(loadGlobal(address), loadGlobal(address + (Axes > Rank && summary.data)));
  } else {
    int left = counts[Axis];
    NO_UNROLL do {
      includeCells<Axis + 1, Rank>(bounds, summary, address, counts);
      address += summary.strides[Axis];
    } while (--left > 0);
  }
}

template <int... Cell, class T, int Axes, int Rank>
INLINE Bounds<T> rangeOf(const View<T, Axes>& summary, const int (&first)[Rank],
                         const int (&last)[Rank]) {
  constexpr int kCell[]{Cell...};
  const T* address = firstElement(summary);
  int counts[Rank], cells = 1;
  UNROLL for (int axis = 0; axis < Rank; ++axis) {
    const int from = clampIndex(u32(max(first[axis], 0)) / kCell[axis], summary.sizes[axis]);
    const int to = clampIndex(u32(max(last[axis], 0)) / kCell[axis], summary.sizes[axis]);
    address += u32(from) * summary.strides[axis];
    counts[axis] = max(to - from, 0) + 1;
    cells = min(cells * min(counts[axis], 65), 65);
  }
  Bounds<T> bounds = Bounds<T>::everything();
  if (cells > 64) return bounds;
  bounds = {bounds.high, bounds.low};
  includeCells<0, Rank>(bounds, summary, address, counts);
  return bounds;
}

INLINE Bounds<float> fromRanks(Bounds<int> ranks) {
  const auto real = [](int rank) { return __int_as_float(rank < 0 ? rank ^ 0x7fffffff : rank); };
  const float low = real(ranks.low), high = real(ranks.high);
  return {minimumOf(low, high), maximumOf(low, high)};
}

template <class F> INLINE float leastOf(int begin, int end, F f) {
  float least = infinity();
  NO_UNROLL for (; begin < end; begin += 32)
    least = minimumOf(least, f(min(begin + laneIndex(), end - 1)));
  UNROLL for (int lanes = 16; lanes > 0; lanes /= 2)
    least = minimumOf(least, __shfl_xor_sync(~0u, least, lanes));
  return least;
}

// As `tile.seek_on`.
struct Search {
  int next, tested, passed;
};
template <class Test> INLINE Search seekOn(int tested, u32 passed, int end, Test test) {
  NO_UNROLL for (; passed == 0 && tested < end; tested += 32) {
    const int index = tested + laneIndex();
    passed = __ballot_sync(~0u, test(min(index, end - 1)) && index < end);
  }
  return {passed == 0 ? end : tested - 33 + __ffs(passed), tested, int(passed & passed - 1)};
}

// The first index from `begin` up that passes `test`, or else `end`. Each lane tries one.
template <class Test> INLINE int seek(int begin, int end, Test test) {
  NO_UNROLL for (; begin < end; begin += 32) {
    const int index = begin + laneIndex();
    const u32 passed = __ballot_sync(~0u, test(min(index, end - 1)) && index < end);
    if (passed != 0) return begin + __ffs(passed) - 1;
  }
  return end;
}
