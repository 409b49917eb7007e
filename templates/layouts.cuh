// ---- Gathered tensors ---------------------------------------------------------------------------

template <class T, int Rank> INLINE bool isInside(const View<T, Rank>& tensor, Place at) {
  return u32(at.batch) < u32(tensor.sizes[0]) && u32(at.head) < u32(tensor.sizes[1]) &&
         u32(at.row) < u32(tensor.sizes[2]);
}

template <class T> INLINE auto* rowOrNull(const View<T, 4>& tensor, Place at, bool wanted) {
  return wanted && isInside(tensor, at) ? tensor.rowAt(at.batch, at.head, at.row) : nullptr;
}

// Rows that a warp has prepared to copy, so that their loads are under way meanwhile.
struct Prepared {
  int batch = -1, head = 0, row = 0;

  INLINE bool is(int b, int h, int r) const { return batch == b && head == h && row == r; }
};

// Up to this many runs of 16 codes for each lane, with their scales.
constexpr int kRunsInFlight = 8;
struct CodeRuns {
  u32 words[kRunsInFlight][4];
  u32 scales[kRunsInFlight];
  const u8* row; // this lane's
  const void* rowScales;
};

template <class Source, class Find> struct Gathered {
  Source source;
  Find find;
  Prepared found, loaded;
  bool looksAhead = false;
  int loadedBegin, loadedEnd;
  Place place; // of this lane's row
  CodeRuns runs;

  // A lane's place among the rows from `row` on.
  INLINE void startFinding(int batch, int head, int row) {
    found = {batch, head, row};
    place = find(batch, head, row + laneIndex());
  }
  INLINE Place placeFrom(int batch, int head, int row) {
    if (!found.is(batch, head, row)) startFinding(batch, head, row);
    return place;
  }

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

// Trades pairs among the four lanes of a row, so that each has runs of eight columns.
template <class T, int Rows, int Columns>
INLINE Tile<T, Rows, Columns> inWideRuns(Tile<T, Rows, Columns> tile) {
  UNROLL for (int lanes = 1; lanes <= 2; lanes *= 2) {
    const bool upper = laneIndex() & lanes;
    UNROLL for (int i = 0; i < tile.kWords; ++i) {
      if (i / 2 & lanes) continue; // a row's words are two apart
      u32 &low = tile.x[i], &high = tile.x[i + 2 * lanes];
      const u32 other = __shfl_xor_sync(~0u, upper ? low : high, lanes);
      low = upper ? other : low, high = upper ? high : other;
    }
  }
  return tile;
}

// Stores a tile in such runs. A wide one goes by parts, since trading it whole takes more
// registers.
template <int Width, int Done = 0, class Target, class T, int Rows, int Columns>
INLINE void storeShuffled(const Target& target, int batch, int head, int row, int column,
                          const Tile<T, Rows, Columns>& tile) {
  constexpr int kStep = Columns > 128 ? 32 : Columns;
  storeWide<Width>(target, batch, head, row, column + Done,
                   inWideRuns(columnsOf<Tile<T, Rows, kStep>, Done>(tile)));
  if constexpr (Done + kStep < Columns)
    storeShuffled<Width, Done + kStep>(target, batch, head, row, column, tile);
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

// Into an aligned tensor of codes, for threads with runs of eight columns. Its rows are padded.
template <int Width, class T, class Find, class In>
INLINE void storeCodes(const Gathered<View<T, 4>, Find>& target, int batch, int head, int row,
                       int column, const In& in) {
  column += firstColumn<8>();
  UNROLL for (int r = 0; r < in.R; ++r) {
    auto* const out = rowOrNull(target.source, target.find(batch, head, row + rowOf(r)), true);
    UNROLL for (int c = 0; c < in.C; c += 8) {
      u32 words[2]{};
      UNROLL for (int n = 0; n < 8; ++n)
        words[n / 4] |= u32(u8(encode<T>(in.at(r, c + n)))) << n % 4 * 8;
      if (const int at = column + columnOf<8>(c); out && at < Width)
        *reinterpret_cast<uint2*>(out + at) = {words[0], words[1]};
    }
  }
}
