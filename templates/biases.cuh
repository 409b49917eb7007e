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

// Makes four pairs of f16 from those two.
INLINE void widenBooleans(u32* x) {
  UNROLL for (int i = 3; i >= 0; --i) {
    const u32 pair = __byte_perm(x[i / 2], 0, i % 2 == 0 ? 0x4140 : 0x4342);
    x[i] = (pair + 0x00ff00ff >> 8 & 0x00010001) * 0x3c00;
  }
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
    if constexpr (sizeof(Element) < 4) {
      if (!isInRuns) return out;
      UNROLL for (int n = 0; n < out.kWords; ++n) {
        if (n % 4 == 0 && sizeof(Element) == 1) widenBooleans(out.x + n);
        if (n % 4 == 0) transposeInQuad(out.x + n);
        if (Flipped) out.x[n] = transposed(out.x[n]);
      }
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
