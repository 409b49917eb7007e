// ---- Gathered tensors ---------------------------------------------------------------------------

struct Place {
  int batch, head, row;
};

template <class T, int Rank> INLINE bool isInside(const View<T, Rank>& tensor, Place at) {
  return u32(at.batch) < u32(tensor.sizes[0]) && u32(at.head) < u32(tensor.sizes[1]) &&
         u32(at.row) < u32(tensor.sizes[2]);
}

template <class T> INLINE auto* rowOrNull(const View<T, 4>& tensor, Place at, bool wanted) {
  return wanted && isInside(tensor, at) ? tensor.rowAt(at.batch, at.head, at.row) : nullptr;
}

template <class Source, class Find> struct Gathered {
  Source source;
  Find find;

  INLINE bool holds(int batch, int head, int row) const {
    return isInside(source, find(batch, head, row));
  }
  INLINE auto* rowAt(int batch, int head, int row) const {
    const Place at = find(batch, head, row);
    return source.rowAt(at.batch, at.head, at.row);
  }
};
template <class Source, class Find> INLINE auto gathered(const Source& source, Find find) {
  return Gathered<Source, Find>{source, find};
}

// As `store`, with any strides and into any type, for threads with runs of Run columns.
template <int Width, int Run, class T, class Find, class In>
INLINE void storeElements(const Gathered<View<T, 4>, Find>& target, int batch, int head, int row,
                          int column, const In& in) {
  column += firstColumn<Run>();
  UNROLL for (int r = 0; r < in.R; ++r) {
    auto* const out = rowOrNull(target.source, target.find(batch, head, row + rowOf(r)), true);
    if (!out) continue;
    UNROLL for (int c = 0; c < in.C; ++c)
      if (const int at = column + columnOf<Run>(c); at < Width)
        out[at * target.source.strides[3]] = encode<T>(in.at(r, c));
  }
}

// ---- Gathering into shared memory ---------------------------------------------------------------

// Each lane finds one row. Then the warp moves up to 32 rows, with neighbouring lanes on
// neighbouring bytes. A row that isn't wanted becomes zeros. A Frugal copy takes few registers.

template <class T> INLINE T* fromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(~0u, reinterpret_cast<u64>(pointer), lane));
}

// Of the 16-byte unit `unit` of a whole row.
template <class T, int Rows, int Columns>
INLINE u32 addressIn(Shared<T, Rows, Columns> matrix, int row, int unit) {
  return matrix.address + unit / 8 * Rows * 128 + row * 128 + (unit ^ row) % 8 * 16;
}

template <int Count, int Width, bool Frugal, class T, int Rows, int Columns>
INLINE void moveRows(Shared<T, Rows, Columns> to, int first, int count, const View<T, 4>& from,
                     Place at, bool wanted) {
  constexpr int kUnrolled = Frugal ? 1 : 8;
  const u16* const mine = rowOrNull(from, at, wanted);
  const int unit = laneIndex() % 8;
  _Pragma("unroll kUnrolled") for (int step = 0; step < Count; step += 4) {
    const int r = step + laneIndex() / 8;
    const u16* const row = fromLane(mine, r);
    const u32 address = addressIn(to, first + r, unit);
    UNROLL for (int column = 0; column < Columns; column += 64) {
      if (r >= count || (column + 64 > Columns && column + unit * 8 >= Columns)) break;
      const int bytes =
          column + 64 <= Width ? 16 : max(0, min(16, 2 * (Width - column) - 16 * unit));
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(
                       address + column * 2 * Rows),
                   "l"(row + column + unit * 8), "r"(row ? bytes : 0)
                   : "memory");
    }
  }
}

template <int Bits> INLINE void loadRun(u32* x, const u8* address) {
  if constexpr (Bits == 8)
    asm("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
        : "l"(address));
  if constexpr (Bits == 4)
    asm("ld.global.cg.v2.u32 {%0, %1}, [%2];" : "=r"(x[0]), "=r"(x[1]) : "l"(address));
  UNROLL for (int n = 0; n < (Bits == 6 ? 3 : 0); ++n)
    x[n] = loadGlobal(reinterpret_cast<const int*>(address) + n);
}

INLINE void storeShared(u32 address, const u32* x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

// Each lane takes runs of 16 codes, and loads several before it converts any.
template <int Count, int Width, bool Frugal, class T, int Rows, int Columns, int Bits, int Group,
          class Code, class Scale>
INLINE void moveRows(Shared<T, Rows, Columns> to, int first, int count,
                     const Dequantized<Bits, Group, Code, Scale>& from, Place at, bool wanted) {
  constexpr int kRuns = Columns / 16, kSteps = (Count * kRuns + 31) / 32;
  constexpr int kAtOnce = Frugal ? 1 : kSteps < 8 ? kSteps : 8;
  const auto* const mine = reinterpret_cast<const u8*>(rowOrNull(from.codes, at, wanted));
  const auto* const myScales = Group != 0 ? from.scales.rowAt(at.batch, at.head, at.row) : nullptr;
  const auto* const zeros = reinterpret_cast<const u8*>(emptyTable);
  NO_UNROLL for (int step = 0; step < kSteps; step += kAtOnce) {
    u32 words[kAtOnce][4];
    float scales[kAtOnce];
    UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const u32 index = (step + n) * 32 + laneIndex(), r = index / kRuns, run = index % kRuns;
      const u8* const row = fromLane(mine, r);
      const bool exists = row && r < Count && 16 * run < Width;
      loadRun<Bits>(words[n], exists ? row + run * 2 * Bits : zeros);
      if constexpr (Group != 0) {
        const auto* scale = fromLane(myScales, r) + 16 * run / Group * from.scales.strides[3];
        const auto bits = loadGlobal(exists ? scale : reinterpret_cast<decltype(scale)>(zeros));
        if constexpr (Format<Scale>::kPaired)
          scales[n] = Format<Scale>::unpack(bits, 0);
        else
          scales[n] = bits;
      }
    }
    UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const u32 index = (step + n) * 32 + laneIndex(), r = index / kRuns, run = index % kRuns;
      u32 pairs[8];
      decodeRun<T, Code, Bits, Group != 0>(pairs, words[n], scales[n]);
      if (r >= count) continue;
      // Runs four apart lie in the same banks of two panels, so they take their halves in turn.
      const int swapped = run / 4 % 2;
      UNROLL for (int half = 0; half < 2; ++half) {
        u32 unit[4];
        UNROLL for (int i = 0; i < 4; ++i)
          unit[i] = swapped ? pairs[4 * (1 - half) + i] : pairs[4 * half + i];
        storeShared(addressIn(to, first + r, 2 * run + (half ^ swapped)), unit);
      }
    }
  }
}

// One warp fills Count rows of a matrix from its row `first` on, or with Clipped, as many as there
// are.
template <int Count, int Width, bool Frugal, bool Clipped, class T, int Rows, int Columns,
          class From>
INLINE void gatherRows(Shared<T, Rows, Columns> to, int first, const From& from, int batch,
                       int head, int row, int begin, int end) {
  constexpr int kAtOnce = Count < 32 ? Count : 32, kUnrolled = Frugal ? 1 : 2;
  const int last = Clipped ? min(first + Count, Rows) : first + Count;
  _Pragma("unroll kUnrolled") for (int done = 0; done < Count; done += 32) {
    const int count = Clipped || Count % kAtOnce != 0 ? min(last - first - done, kAtOnce) : kAtOnce;
    const int own = row + first + done + laneIndex();
    moveRows<kAtOnce, Width, Frugal>(to, first + done, max(count, 0), from.source,
                                     from.find(batch, head, own),
                                     own >= begin && own < end && laneIndex() < count);
  }
}

// Into a lockstep ring, by all the block's warps.
template <class Matrix, int Width, int Warps, class Port, class From, class... At>
INLINE void copyTogether(Port& port, Slot slot, const From& from, At... at) {
  constexpr int kEach = (Matrix::kRows + 4 * Warps - 1) / (4 * Warps) * 4;
  gatherRows<kEach, Width, false, kEach * Warps != Matrix::kRows>(
      port.template view<Matrix>(slot), Warps == 1 ? 0 : threadIdx.x / 32 * kEach, from, at...);
}

// Makes a slot's barrier wait for what this warp has put there by its own loads and stores.
INLINE void includeOwnCopies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Into a ring with barriers, by a producer's warp.
template <class Matrix, int Width, class Port, class From, class... At>
INLINE void copyAlone(Port& port, Slot slot, const From& from, At... at) {
  gatherRows<Matrix::kRows, Width, true, false>(port.template view<Matrix>(slot), 0, from, at...);
  includeOwnCopies(port.full(slot));
}

// The same by TMA, where each Run rows lie together. A lane takes a run; one that is outside the
// bounds is sought outside the tensor, and one that they cut is copied by the whole warp.
template <class Matrix, int Width, int Run, class Port, class Map, class From>
INLINE void copyInRuns(Port& port, Slot slot, const Map& map, int batch, int head, int row,
                       int begin, int end, const From& from) {
  constexpr int kRuns = Matrix::kRows / Run;
  const Matrix to = port.template view<Matrix>(slot);
  const int own = laneIndex() % kRuns * Run, first = row + own;
  Place at = from.find(batch, head, first);
  const bool whole = first >= begin && first + Run <= end;
  const bool none = max(first, begin) >= min(first + Run, end);
  if (none || !isInside(from.source, {at.batch, at.head, 0})) at = {0, 0, -Run};
  u32 cut = __ballot_sync(~0u, laneIndex() < kRuns && !whole && !none);
  port.copied += (kRuns - __popc(cut)) * Run * 128 * ((Matrix::kColumns + 63) / 64);
  if (laneIndex() < kRuns && (whole || none))
    port.template copyBox<Matrix::kRows, Matrix::kColumns>(slot, own, map, at.batch, at.head,
                                                           at.row);
  __syncwarp();
  if (cut == 0) return;
  NO_UNROLL for (; cut != 0; cut &= cut - 1)
    gatherRows<Run, Width, true, false>(to, (__ffs(cut) - 1) * Run, from, batch, head, row, begin,
                                        end);
  includeOwnCopies(port.full(slot));
}

// ---- Prefetching gathered rows ------------------------------------------------------------------

template <int Bytes> INLINE void prefetchBytes(const void* row) {
  UNROLL for (int at = 0; at < Bytes; at += 64)
    if (row) asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(row) + at));
}
template <int Width, class T>
INLINE void prefetchRow(const View<T, 4>& from, Place at, bool wanted) {
  prefetchBytes<2 * Width>(rowOrNull(from, at, wanted));
}
template <int Width, int Bits, int Group, class Code, class Scale>
INLINE void prefetchRow(const Dequantized<Bits, Group, Code, Scale>& from, Place at, bool wanted) {
  prefetchBytes<Width * Bits / 8>(rowOrNull(from.codes, at, wanted));
  if constexpr (Group != 0) prefetchBytes<1>(rowOrNull(from.scales, at, wanted));
}

template <int Count, int Width, int Warps, class From>
INLINE void prefetchGathered(const From& from, int batch, int head, int row, int begin, int end) {
  UNROLL for (int done = 0; done < Count; done += 32 * Warps) {
    const int own = row + done + threadIdx.x % (32 * Warps);
    prefetchRow<Width>(from.source, from.find(batch, head, own),
                       own >= begin && own < min(end, row + Count));
  }
}
