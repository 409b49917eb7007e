// ---- Tiles of a table, such as a bias or a mask -------------------------------------------------

// Eight elements: four words of 16-bit floats, or two of booleans.
INLINE void loadEight(u32* x, const u16* address) {
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "l"(address));
}
INLINE void loadEight(u32* x, const bool* address) {
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(address));
}

// Of an 8x8 matrix, of which each lane has a pair.
INLINE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A load costs the L1 cache a cycle for each line that it touches, so these touch each one once.
// With Flipped, the tile's rows are contiguous. Each quad takes four runs of eight, one of each of
// four 8x8 matrices. `across` is the other axis's stride.
template <class Out, bool Flipped, class Element>
INLINE Out lookUpRuns(const Element* first, i64 across) {
  constexpr int kGroups = Out::R / 2, kSteps = Out::C / 4;
  const int lane = laneIndex(), matrix = lane % 4;
  const int row = warpInRole() * 16 + matrix % 2 * 8, column = matrix / 2 * 8;
  first += Flipped ? row + (column + lane / 4) * across : column + (row + lane / 4) * across;
  Out out{};
  UNROLL for (int n = 0; n < kGroups * kSteps; ++n) {
    const int down = n / kSteps * 16 * kRoleWarps, along = n % kSteps * 16;
    loadEight(out.x + 4 * n, first + (Flipped ? down + along * across : along + down * across));
  }
  return out;
}

// A tile whose loads may still be under way.
template <class Out, bool Flipped, class Element> struct LookedUp {
  Out tile;
  bool isInRuns = false;

  INLINE Out arranged() const {
    Out out = tile;
    if constexpr (sizeof(Element) == 2) {
      if (!isInRuns) return out;
      UNROLL for (int n = 0; n < out.kWords; ++n) {
        if (n % 4 == 0) transposeInQuad(out.x + n);
        if (Flipped) out.x[n] = transposed(out.x[n]);
      }
    }
    return out;
  }
};

// A tile of zeros and ones. Of its word 4 n + m, half h is bit n % 8 + 8 h of bits[n / 8][m].
template <class Out> struct BitTile {
  static constexpr int R = Out::R, C = Out::C;
  u32 bits[(Out::kWords + 31) / 32][4];

  INLINE float at(int r, int c) const {
    const int word = Out::index(r, c) / 2;
    return bits[word / 32][word % 4] & 1 << word / 4 % 8 + c % 2 * 8 ? 1 : 0;
  }
  INLINE operator Out() const {
    return map<Out>([](float x) { return x; }, *this);
  }
};

// Booleans change lanes as bits, eight runs at a time.
template <class Out, bool Flipped> struct LookedUp<Out, Flipped, bool> {
  Out tile;
  bool isInRuns = false;

  INLINE BitTile<Out> arranged() const {
    BitTile<Out> out{};
    if (!isInRuns) {
      UNROLL for (int i = 0; i < Out::kWords; ++i)
        out.bits[i / 32][i % 4] |= (tile.x[i] >> 10 & 1 | tile.x[i] >> 18 & 256) << i / 4 % 8;
      return out;
    }
    const int lane = laneIndex();
    UNROLL for (int first = 0; first < Out::kWords; first += 32) {
      u32 bytes[2]{};
      UNROLL for (int i = 0; i < min(Out::kWords - first, 32) / 2; ++i) {
        const u32 x = tile.x[first + i / 2 * 4 + i % 2];
        bytes[i % 2] |= (((x & 0x7f7f7f7f) + 0x7f7f7f7f | x) & 0x80808080) >> 7 - i / 2;
      }
      const auto from = [&](int source, u32 selector) {
        return __byte_perm(__shfl_sync(~0u, bytes[0], source), __shfl_sync(~0u, bytes[1], source),
                           selector);
      };
      UNROLL for (int m = 0; m < 4; ++m)
        out.bits[first / 32][m] = Flipped ? __byte_perm(from(lane % 4 * 8 + m, lane / 4),
                                                        from(lane % 4 * 8 + 4 + m, lane / 4), 0x40)
                                          : from(lane / 4 * 4 + m, lane % 4 * 0x22 + 0x10);
    }
    return out;
  }
};

template <class Out, class F> INLINE Out tileOf(F element) {
  Out out;
  UNROLL for (int i = 0; i < Out::R * Out::C / 2; ++i) {
    const int r = i % Out::R, c = i / Out::R * 2;
    if constexpr (sizeof element(r, c) == 2)
      out.x[out.index(r, c) / 2] = element(r, c) | u32(element(r, c + 1)) << 16;
    else
      out.set(r, c, float(element(r, c)), float(element(r, c + 1)));
  }
  return out;
}

template <class Out, int RowAxis, int ColumnAxis, class T, int Rank, class... Indices>
INLINE LookedUp<Out, (RowAxis > ColumnAxis), typename Stored<T>::Element>
lookUpTile(const View<T, Rank>& table, Indices... indices) {
  const int at[]{indices...};
  const auto* corner = firstElement(table);
  UNROLL for (int axis = 0; axis < Rank; ++axis)
    if (axis != RowAxis && axis != ColumnAxis)
      corner += u32(clampIndex(at[axis], table.sizes[axis])) * table.strides[axis];
  const int row = at[RowAxis], rows = table.sizes[RowAxis];
  const int column = at[ColumnAxis], columns = table.sizes[ColumnAxis];
  const i64 down = table.strides[RowAxis], along = table.strides[ColumnAxis];

  if constexpr (sizeof *corner < 4) {
    constexpr bool kFlipped = RowAxis > ColumnAxis;
    const auto* const first = corner + row * down + column * along;
    const i64 across = kFlipped ? along : down;
    if ((kFlipped ? down : along) == 1 && (u64(first) / sizeof *first | across) % 8 == 0 &&
        min(row, column) >= 0 && row <= rows - Out::R * 8 * kRoleWarps &&
        column <= columns - Out::C * 4)
      return {lookUpRuns<Out, kFlipped>(first, across), true};
  }
  const auto rowAt = [&](int r) { return corner + u32(clampIndex(row + rowOf(r), rows)) * down; };
  const int own = column + firstColumn();
  if (RowAxis < ColumnAxis && along == 1 && column >= 0) // then the offsets are constants
    return {tileOf<Out>([&](int r, int c) {
      const auto last = loadGlobal(rowAt(r) + (columns - 1));
      return columnOf(c) < columns - own ? loadGlobal(rowAt(r) + own + columnOf(c)) : last;
    })};
  return {tileOf<Out>([&](int r, int c) {
    return loadGlobal(rowAt(r) + u32(clampIndex(own + columnOf(c), columns)) * along);
  })};
}
