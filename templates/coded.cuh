// ---- Codes that stay packed until they reach the registers --------------------------------------

// The element of such a matrix in shared memory. A row has its codes, and then its scales.
template <class T, class Code, int Bits, int Width, int Group, class Scale, int RowBytes>
struct Coded {};

template <class T, class Code, int Bits, int Width, int Group, class Scale, int RowBytes, int Rows,
          int Columns, int Pitch>
struct Shared<Coded<T, Code, Bits, Width, Group, Scale, RowBytes>, Rows, Columns, Pitch> {
  using Element = Coded<T, Code, Bits, Width, Group, Scale, RowBytes>;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kCodeBytes = Width * Bits / 8, kRowBytes = RowBytes;
  // A row is taken in eight stretches, and each of those in pieces.
  static constexpr int kStretch = Columns / 8;
  static constexpr int kPiece = kStretch % 16 == 0 ? 16 : kStretch % 8 == 0 ? 8 : kStretch;
  static constexpr int kWords = (kPiece * Bits + 31) / 32;
  u32 address;
  int column = 0;

  template <int FewerRows, int FewerColumns>
  INLINE Shared<Element, FewerRows, FewerColumns, Pitch> slice(int row, int first) const {
    return {address + row * RowBytes, column + first};
  }
  INLINE float scaleOf(int row, int stretch) const {
    if constexpr (Group == 0) return 1;
    const u32 offset =
        u32(column + stretch * kStretch) / max(Group, 1) * (4 >> Format<Scale>::kPaired);
    u32 word;
    loadWords<1, 4>(&word, address + row * RowBytes + kCodeBytes + (offset & ~3));
    if constexpr (Format<Scale>::kPaired) return Format<Scale>::unpack(word >> offset % 4 * 8, 0);
    return __uint_as_float(word);
  }
  INLINE void loadPiece(u32* x, int row, int stretch, int first) const {
    constexpr int kBytes = kPiece * Bits / 8;
    const u32 at = address + row * RowBytes + (column + stretch * kStretch + first) * Bits / 8;
    if constexpr (kBytes % 4 == 0) return loadWords<kWords, kBytes>(x, at);
    loadWords<kWords, 4>(x, at & ~3);
    UNROLL for (int i = 0; i < kWords; ++i)
      x[i] = __funnelshift_r(x[i], x[min(i + 1, kWords - 1)], at % 4 * 8);
  }
};

// Two stretches, whose n-th codes make the n-th pair of T. Nothing has to change lanes for that.
template <class Element, int Words> struct Stretches;
template <class T, class Code, int Bits, int Width, int Group, class Scale, int RowBytes, int Words>
struct Stretches<Coded<T, Code, Bits, Width, Group, Scale, RowBytes>, Words> {
  static constexpr bool kIsInteger = !kSame<Code, e4m3> && !kSame<Code, e5m2>;
  // Whether the codes fit T's fraction, and the scales its range.
  static constexpr bool kInPairs =
      kIsInteger && (Group == 0 || (kSame<T, f16> ? kSame<Scale, f16> : Bits < 8));
  u32 words[2][Words];
  float scales[2];
  u32 heads, tails; // that add up to the scales

  INLINE void setScales(float first, float second) {
    // 15 bits of a scale times the 9 of a byte's offset are exact.
    constexpr u32 kKept = kInPairs ? (kSame<T, Scale> ? ~0 : ~0xffff) : kIsInteger ? ~0x1ff : ~0;
    const auto rounded = [](float x) {
      return __uint_as_float(__float_as_uint(x) + (kInPairs ? 0 : ~kKept / 2) & kKept);
    };
    scales[0] = rounded(first), scales[1] = rounded(second);
    if constexpr (kInPairs && Group != 0) heads = Format<T>::pack(scales[0], scales[1]);
    if constexpr (kInPairs && Group != 0 && !kSame<T, Scale>)
      tails = Format<T>::pack(first - scales[0], second - scales[1]);
  }

  // Two bytes of each, from `byte` on.
  INLINE u32 bytesAt(int byte, u32 selector) const {
    const int word = byte / 4, next = min(word + 1, Words - 1), at = byte % 4;
    const auto of = [&](const u32* x) {
      return at == 3 ? __funnelshift_r(x[word], x[next], 24) : x[word];
    };
    return __byte_perm(of(words[0]), of(words[1]), selector + at % 3 * 0x1111);
  }

  INLINE float numberOf(int side, int n) const {
    const u32* const x = words[side];
    if constexpr (!kIsInteger)
      return Format<f16>::unpack(widenPair<Code>(x[n / 4], n / 2 % 2), n % 2) * scales[side];
    else if constexpr (Bits == 8) // under this exponent, the second byte counts ones
      return fmaf(
          __uint_as_float(__byte_perm(0x47000000, x[n / 4] ^ 0x80808080, 0x3040 + n % 4 * 16)),
          scales[side], -32896 * scales[side]);
    else
      return widenInteger<Bits>(x, n) * scales[side];
  }

  INLINE u32 pairAt(int n) const {
    if constexpr (kInPairs) {
      const int byte = n / (16 / Bits) * (16 / Bits) * Bits / 8;
      const u32 codes = integersOf<T, Bits>(bytesAt(byte, 0x5410) >> (n * Bits - 8 * byte));
      constexpr u32 kZeros = 0x80008000;
      if constexpr (Group == 0) return codes;
      return fmaOfPairs<T>(codes, heads,
                           kSame<T, Scale> ? kZeros : fmaOfPairs<T>(codes, tails, kZeros));
    } else if constexpr (!kIsInteger && kSame<T, f16> && Group == 0) {
      return widenPair<Code>(bytesAt(n / 2 * 2, 0x5140), n % 2);
    } else {
      return Format<T>::pack(numberOf(0, n), numberOf(1, n));
    }
  }
};

// ---- Their copies ----

// Scales that can't be copied in aligned words pass through the registers.
template <int Count, class Scale>
INLINE void copyScales(u32 to, const typename Stored<Scale>::Element* from, i64 stride) {
  constexpr int kPerWord = Format<Scale>::kPaired ? 2 : 1;
  constexpr int kBytes = Count * sizeof *from;
  if constexpr (kBytes == 8 || kBytes == 16)
    if (stride == 1 && u64(from) % kBytes == 0) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from),
                   "n"(kBytes), "r"(from ? kBytes : 0)
                   : "memory");
      return;
    }
  if (kPerWord == 1 || (Count % 2 == 0 && stride == 1 && u64(from) % 4 == 0)) {
    UNROLL for (int n = 0; n < Count; n += kPerWord)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to + n / kPerWord * 4),
                   "l"(from + n * stride), "r"(from ? 4 : 0)
                   : "memory");
  } else if constexpr (kPerWord == 2) {
    UNROLL for (int n = 0; n < Count; n += 2) {
      const u32 word =
          from ? from[n * stride] | u32(from[min(n + 1, Count - 1) * stride]) << 16 : 0;
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(to + 2 * n), "r"(word) : "memory");
    }
  }
}

template <int Count, int Width, Manner How, class T, class Code, int Bits, int Group, class Scale,
          int RowBytes, int Rows, int Columns, class Find>
INLINE void moveRows(Shared<Coded<T, Code, Bits, Width, Group, Scale, RowBytes>, Rows, Columns> to,
                     int first, Gathered<Dequantized<Bits, Group, Code, Scale>, Find>& from,
                     RowSpan rows) {
  constexpr int kUnits = to.kCodeBytes / 16, kLanes = kUnits % 8 == 0 ? 8 : kUnits & -kUnits;
  const Place at = from.find(rows.batch, rows.head, rows.row + laneIndex());
  const auto* const mine =
      reinterpret_cast<const u8*>(rowOrNull(from.source.codes, at, rows.wantsOwn()));
  const u32 top = to.address + first * RowBytes, own = laneIndex() % kLanes * 16;
  UNROLL for (int step = 0; step < Count; step += 32 / kLanes) {
    const int r = step + laneIndex() / kLanes;
    const u8* const row = fromLane(mine, r);
    UNROLL for (int byte = 0; byte < 16 * kUnits && r < rows.count; byte += 16 * kLanes)
      copy16Bytes<How>(top + r * RowBytes + own + byte, row + own + byte, row ? 16 : 0);
  }
  if constexpr (Group != 0)
    if (const auto& scales = from.source.scales; laneIndex() < rows.count)
      copyScales<Width / Group, Scale>(top + laneIndex() * RowBytes + to.kCodeBytes,
                                       mine ? scales.rowAt(at.batch, at.head, at.row) : nullptr,
                                       scales.strides[3]);
}

// ---- Their products ----
// A product's column 8 n + s is code n of stretch s. Along the keys' columns, the queries take that
// order too; a product with values is put in order once, after the loop.

// The A operands for `Piece` codes of each stretch, from the `first` on.
template <int Piece, class T, int Rows, int Columns, int Pitch>
INLINE void stridedFragments(u32* x, Shared<T, Rows, Columns, Pitch> a, int m, int first) {
  constexpr int kStretch = Columns / 8, kAtOnce = Piece % 8 == 0 ? 4 : 1;
  UNROLL for (int i = 0; i < Piece; i += kAtOnce) {
    const int r = i / (Piece / 2), word = i % (Piece / 2), row = 16 * m + 8 * r + laneIndex() / 4;
    u32 words[2][kAtOnce];
    UNROLL for (int side = 0; side < 2; ++side) {
      const u32 column = (laneIndex() % 4 * 2 + side) * kStretch + first + 2 * word;
      loadWords<kAtOnce, 4 * kAtOnce>(words[side], a.address + column / 64 * Pitch * 128 +
                                                       row * 128 +
                                                       (column * 2 % 128 ^ row % 8 * 16));
    }
    UNROLL for (int n = 0; n < 2 * kAtOnce; ++n)
      x[4 * word + 2 * n + r] =
          __byte_perm(words[0][n / 2], words[1][n / 2], n % 2 ? 0x7632 : 0x5410);
  }
}
template <int Piece, class T, int Rows, int Columns>
INLINE void stridedFragments(u32* x, const Tile<T, Rows, Columns>& a, int m, int first) {
  UNROLL for (int k = 0; k < Piece / 2; ++k)
    fragmentOf(x + 4 * k, a, m, first / 2 + k);
}

template <class T, int Rows, int Columns, int Pitch>
INLINE Tile<T, Rows, Columns> stridedToRegisters(Shared<T, Rows, Columns, Pitch> in) {
  Tile<T, Rows, Columns> out;
  UNROLL for (int m = 0; m < Rows / 16; ++m)
    stridedFragments<Columns / 8>(out.x + m * Columns / 4, in, m, 0);
  return out;
}

template <bool Transposed, class A, class T, class Code, int Bits, int Width, int Group,
          class Scale, int RowBytes, int BRows, int BColumns, int Pitch, int Rows, int Columns>
INLINE Tile<float, Rows, Columns>
multiply(const A& a,
         Shared<Coded<T, Code, Bits, Width, Group, Scale, RowBytes>, BRows, BColumns, Pitch> b,
         Tile<float, Rows, Columns> d) {
  constexpr int kPiece = b.kPiece, kBands = Rows / 16, kCount = BRows / 8;
  const int quad = laneIndex() / 4, own = laneIndex() % 4 * 2;
  // Of keys, a thread has two stretches of one row. Of values, one stretch of two rows.
  const auto rowOfSide = [&](int n, int side) { return 8 * n + (Transposed ? quad : own + side); };
  const auto stretchOf = [&](int side) { return Transposed ? own + side : quad; };
  Stretches<typename decltype(b)::Element, b.kWords> all[kCount];
  const auto load = [&](int n, int first) {
    if (first == 0)
      all[n].setScales(b.scaleOf(rowOfSide(n, 0), stretchOf(0)),
                       b.scaleOf(rowOfSide(n, 1), stretchOf(1)));
    UNROLL for (int side = 0; side < 2; ++side)
      b.loadPiece(all[n].words[side], rowOfSide(n, side), stretchOf(side), first);
  };
  const auto add = [&](int m, int n, const u32* left, u32 low, u32 high) {
    const u32 right[]{low, high};
    Mma<T>::run(d.x + m * Columns / 2 + 4 * n, left, right);
  };
  if constexpr (Transposed) {
    UNROLL for (int first = 0; first < b.kStretch; first += kPiece) {
      u32 left[kBands][2 * kPiece];
      UNROLL for (int m = 0; m < kBands; ++m)
        stridedFragments<kPiece>(left[m], a, m, first);
      UNROLL for (int n = 0; n < kCount; ++n) {
        load(n, first);
        UNROLL for (int k = 0; k < kPiece; k += 2) {
          const u32 low = all[n].pairAt(k), high = all[n].pairAt(k + 1);
          UNROLL for (int m = 0; m < kBands; ++m)
            add(m, n, left[m] + 2 * k, low, high);
        }
      }
    }
  } else {
    UNROLL for (int i = 0; i < kCount / 2 * (b.kStretch / kPiece); ++i) {
      const int k = i / (b.kStretch / kPiece), first = i % (b.kStretch / kPiece) * kPiece;
      load(2 * k, first), load(2 * k + 1, first);
      UNROLL for (int n = 0; n < kPiece; ++n) {
        const u32 low = all[2 * k].pairAt(n), high = all[2 * k + 1].pairAt(n);
        UNROLL for (int m = 0; m < kBands; ++m) {
          u32 left[4];
          fragmentOf(left, a, m, k);
          add(m, first + n, left, low, high);
        }
      }
    }
  }
  return d;
}

// Bytes can't be scaled in bf16, and f32 takes half as long again. So a row's one scale goes to its
// scores, or to its weights.
template <bool Transposed, class A, int Width, class Scale, int RowBytes, int BRows, int BColumns,
          int Pitch, int Rows, int Columns>
INLINE Tile<float, Rows, Columns>
multiply(const A& a,
         Shared<Coded<bf16, i8, 8, Width, Width, Scale, RowBytes>, BRows, BColumns, Pitch> b,
         Tile<float, Rows, Columns> d) {
  const Shared<Coded<bf16, i8, 8, Width, 0, Scale, RowBytes>, BRows, BColumns, Pitch> codes{
      b.address, b.column};
  Tile<float, 1, BRows> scales;
  UNROLL for (int c = 0; c < scales.C; ++c)
    scales.x[c] = b.scaleOf(firstColumn() + columnOf(c), 0);
  if constexpr (Transposed)
    return map<decltype(d)>([](float x, float scale, float sum) { return fmaf(x, scale, sum); },
                            multiply<true>(a, codes, filled<decltype(d)>(0)), scales, d);
  else
    return multiply<false>(map<A>([](float x, float scale) { return x * scale; }, a, scales), codes,
                           d);
}

// A thread has a quarter of each row, and gives each 8 columns of that to its four lanes.
template <int Rows, int Columns>
INLINE Tile<float, Rows, Columns> unstrided(const Tile<float, Rows, Columns>& in) {
  constexpr int kStretch = Columns / 8;
  Tile<float, Rows, Columns> out;
  UNROLL for (int i = 0; i < 2 * in.R; ++i) {
    const int r = i / 2, odd = i % 2;
    const auto own = [&](int pair) {
      return in.at(r, (2 * pair + odd) % kStretch * 2 + (2 * pair + odd) / kStretch);
    };
    if constexpr (kStretch % 4 == 0) {
      UNROLL for (int pair = 0; pair < kStretch; pair += 4) {
        float x[]{own(pair), own(pair + 1), own(pair + 2), own(pair + 3)};
        transposeInQuad(x);
        UNROLL for (int lane = 0; lane < 4; ++lane)
          out.x[out.index(r, (lane * kStretch + pair) / 2 + odd)] = x[lane];
      }
    } else {
      UNROLL for (int pair = 0; pair < 4 * kStretch; ++pair) {
        const float x =
            __shfl_sync(~0u, own(pair % kStretch), laneIndex() / 4 * 4 + pair / kStretch);
        float& place = out.x[out.index(r, pair / 4 * 2 + odd)];
        place = pair % 4 == 0 || laneIndex() % 4 == pair % 4 ? x : place;
      }
    }
  }
  return out;
}
