// ---- Gathering into shared memory ---------------------------------------------------------------

// Each warp has a share of a matrix's rows, and takes up to 32 at a time. Each lane finds one; then
// they all move them, with neighbouring lanes on neighbouring bytes. A row that isn't wanted
// becomes zeros.

// A producer has few registers. What is read once is the first to leave the L2 cache, which then
// keeps the code, the tables and the partial results.
enum Manner { kUsual, kFrugal, kOnce };

template <int Rows, int Warps> struct Shares {
  static constexpr int kEach = (Rows + 4 * Warps - 1) / (4 * Warps) * 4;
  static constexpr int kAtOnce = kEach < 32 ? kEach : 32;

  static INLINE int first() { return Warps == 1 ? 0 : uniform(threadIdx.x / 32 % Warps) * kEach; }
  // How many this warp takes at once, when it has done `done`.
  static INLINE int count(int done) {
    if constexpr (kEach * Warps == Rows && kEach % kAtOnce == 0) return kAtOnce;
    return max(min(min(Rows - first(), kEach) - done, kAtOnce), 0);
  }
};

// `count` rows from `row` on, of which those from `begin` to `end` are wanted.
struct RowSpan {
  int batch, head, row, count, begin, end;

  INLINE bool wantsOwn() const {
    return laneIndex() < count && row + laneIndex() >= begin && row + laneIndex() < end;
  }
};

template <class T> INLINE T* fromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(~0u, reinterpret_cast<u64>(pointer), lane));
}

// Of the 16-byte unit `unit` of a whole row.
template <class T, int Rows, int Columns>
INLINE u32 addressIn(Shared<T, Rows, Columns> matrix, u32 row, u32 unit) {
  return matrix.address + unit / 8 * Rows * 128 + row * 128 + (unit ^ row) % 8 * 16;
}

// What isn't read is filled with zeros.
template <Manner How> INLINE void copy16Bytes(u32 to, const void* from, int bytes) {
  if constexpr (How == kOnce) {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(bytes), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
  }
}

// Count rows, from lane `lane` on, to the matrix's rows from `first + lane` on.
template <int Count, int Width, Manner How, class T, int Rows, int Columns>
INLINE void copyFound(Shared<T, Rows, Columns> to, int first, int lane, int count,
                      const u16* mine) {
  constexpr int kUnrolled = How == kFrugal ? 1 : 8;
  const int unit = laneIndex() % 8;
  _Pragma("unroll kUnrolled") for (int step = 0; step < Count; step += 4) {
    const int r = lane + step + laneIndex() / 8;
    const u16* const row = fromLane(mine, r);
    const u32 address = addressIn(to, first + r, unit);
    UNROLL for (int column = 0; column < Columns; column += 64) {
      if (r >= count || (column + 64 > Columns && column + unit * 8 >= Columns)) break;
      const int bytes =
          column + 64 <= Width ? 16 : max(0, min(16, 2 * (Width - column) - 16 * unit));
      copy16Bytes<How>(address + column * 2 * Rows, row + column + unit * 8, row ? bytes : 0);
    }
  }
}

// Other elements go as the 16-bit ones that fill their bytes.
template <int Count, int Width, Manner How, class T, int Rows, int Columns, class Element>
INLINE void copyFound(Shared<T, Rows, Columns> to, int first, int lane, int count,
                      const Element* mine) {
  copyFound<Count, Width * sizeof *mine / 2, How>(
      Shared<u16, Rows, Columns * sizeof *mine / 2>{to.address}, first, lane, count,
      reinterpret_cast<const u16*>(mine));
}

template <int Count, int Width, Manner How, class Matrix, class T, class Find>
INLINE void moveRows(Matrix to, int first, Gathered<View<T, 4>, Find>& from, RowSpan rows) {
  const Place at = How == kFrugal ? from.placeFrom(rows.batch, rows.head, rows.row)
                                  : from.find(rows.batch, rows.head, rows.row + laneIndex());
  copyFound<Count, Width, How>(to, first, 0, rows.count,
                               rowOrNull(from.source, at, rows.wantsOwn()));
}

template <int Count, int Width, int Rows, class T, class Find>
INLINE void prepareRows(Gathered<View<T, 4>, Find>& from, RowSpan rows) {
  from.looksAhead = true;
  from.startFinding(rows.batch, rows.head, rows.row);
}

// ---- Codes, which pass through registers --------------------------------------------------------

__device__ __align__(16) u8 zeroCodes[1024];

// The row, and the run of 16 codes in it, that a lane takes at a step. Where it can be, each eight
// lanes have four runs of two rows, which lie in different banks. A step then takes whole rows, or
// else a panel of eight, so that a lane's addresses differ only by constants.
template <int Runs> struct CodeRun {
  static constexpr bool kEven = 32 % (2 * Runs) == 0, kPaired = Runs % 4 == 0;
  static constexpr int kRowsAtOnce = kPaired && !kEven ? 8 : 1;
  u32 row, run;

  INLINE explicit CodeRun(u32 step) {
    if constexpr (kRowsAtOnce > 1) {
      row = step / (Runs / 4) * 8 + laneIndex() / 4, run = step % (Runs / 4) * 4 + laneIndex() % 4;
    } else {
      const u32 index = (kEven ? 0 : step * 32) + laneIndex(), within = index % (2 * Runs);
      row = (kEven ? step * 32 / Runs : 0) +
            (kPaired ? index / (2 * Runs) * 2 + within / 4 % 2 : index / Runs);
      run = kPaired ? within / 8 * 4 + within % 4 : index % Runs;
    }
  }
};

template <class Element> INLINE void startScale(u32& bits, const Element* row, i64 offset) {
  const void* const scale = row ? static_cast<const void*>(row + offset) : zeroCodes;
  if constexpr (sizeof(Element) == 1)
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(bits) : "l"(scale));
  else if constexpr (sizeof(Element) == 2)
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(scale));
  else
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(bits) : "l"(scale));
}

// Of the Count rows that a warp converts: all its steps, and those whose loads are under way at
// once.
template <int Count, int Width> struct CodeSteps {
  static constexpr int kRows = CodeRun<Width / 16>::kRowsAtOnce;
  static constexpr int kAll = ((Count + kRows - 1) / kRows * kRows * Width / 16 + 31) / 32;
  static constexpr int kAtOnce = kAll < kRunsInFlight ? kAll : kRunsInFlight;
};

template <int Width, int Bits, int Group, class Code, class Scale>
INLINE void loadRun(CodeRuns& runs, int n, int step,
                    const Dequantized<Bits, Group, Code, Scale>& from) {
  const CodeRun<Width / 16> own(step);
  const u8* const address = fromLane(runs.row, own.row) + own.run * 2 * Bits;
  u32* const x = runs.words[n];
  if constexpr (Bits == 8)
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "l"(address));
  if constexpr (Bits == 4)
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(x[0]), "=r"(x[1])
                 : "l"(address));
  UNROLL for (int i = 0; i < (Bits == 6 ? 3 : 0); ++i)
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(x[i]) : "l"(address + 4 * i));
  if constexpr (Group != 0 && Group != Width) {
    using Element = typename Stored<Scale>::Element;
    startScale(runs.scales[n], static_cast<const Element*>(fromLane(runs.rowScales, own.row)),
               16 * own.run / Group * from.scales.strides[3]);
  }
}

// Starts the loads of the first steps.
template <int Count, int Width, int Bits, int Group, class Code, class Scale>
INLINE void loadCodes(CodeRuns& runs, const Dequantized<Bits, Group, Code, Scale>& from, Place at,
                      bool wanted) {
  const auto* const mine = reinterpret_cast<const u8*>(rowOrNull(from.codes, at, wanted));
  const auto* const myScales =
      Group != 0 && mine ? from.scales.rowAt(at.batch, at.head, at.row) : nullptr;
  runs.row = mine ? mine : zeroCodes, runs.rowScales = myScales;
  UNROLL for (int n = 0; n < CodeSteps<Count, Width>::kAtOnce; ++n)
    loadRun<Width>(runs, n, n, from);
  // A scale for the whole row stays with the row's lane until it is needed.
  if constexpr (Group == Width) startScale(runs.scales[0], myScales, 0);
}

template <int Bytes> INLINE void fetchIntoL2(const void* row) {
  if (!row) return;
  UNROLL for (int at = 0; at < Bytes + (Bytes % 128 != 0 ? 127 : 0); at += 128)
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(row) + min(at, Bytes - 1)));
}

template <int Width, int Bits, int Group, class Code, class Scale>
INLINE void fetchIntoL2(const Dequantized<Bits, Group, Code, Scale>& from, Place at, bool wanted) {
  fetchIntoL2<Width * Bits / 8>(rowOrNull(from.codes, at, wanted));
}
template <int Width, class Codes, int Tail, class T>
INLINE void fetchIntoL2(const WithTail<Codes, Tail, T>& from, Place at, bool wanted) {
  fetchIntoL2<Width>(static_cast<const Codes&>(from), at, wanted);
  fetchIntoL2<2 * Tail>(rowOrNull(from.tail, at, wanted));
  fetchIntoL2<1>(rowOrNull(from.scales, at, wanted));
}

// Each run's registers go to a later run as soon as it is converted. `meanwhile` follows the first.
template <int Count, int Width, class T, int Rows, int Columns, int Bits, int Group, class Code,
          class Scale, class Meanwhile>
INLINE void convertCodes(Shared<T, Rows, Columns> to, int first, int count, CodeRuns& runs,
                         const Dequantized<Bits, Group, Code, Scale>& from, Meanwhile meanwhile) {
  using Steps = CodeSteps<Count, Width>;
  UNROLL for (int step = 0; step < Steps::kAll; ++step) {
    const int n = step % Steps::kAtOnce;
    const CodeRun<Width / 16> own(step);
    const u32 bits = Group == Width ? __shfl_sync(~0u, runs.scales[0], own.row) : runs.scales[n];
    const float scale = scaleFrom<Scale>(bits);
    u32 pairs[8];
    decodeRun<T, Code, Bits, Scale, Group != 0>(pairs, runs.words[n], scale);
    if (step == 0) meanwhile();
    if (step + Steps::kAtOnce < Steps::kAll) loadRun<Width>(runs, n, step + Steps::kAtOnce, from);
    UNROLL for (int half = 0; half < 2; ++half)
      if (own.row < count && 16 * own.run < Columns)
        storeShared(addressIn(to, first + own.row, 2 * own.run + half), pairs + 4 * half);
  }
  const u32 zeros[4]{};
  NO_UNROLL for (int unit = Width / 8; unit < Columns / 8; ++unit)
    if (laneIndex() < count) storeShared(addressIn(to, first + laneIndex(), unit), zeros);
}

// A producer holds no codes from one matrix to the next, since the wait for its keys would wait for
// its values too. It has the next matrix's rows brought into the L2 cache instead.
template <int Count, int Width, Manner How, class Matrix, class From>
INLINE void moveCodes(Matrix to, int first, From& from, RowSpan rows) {
  if constexpr (How == kFrugal) {
    CodeRuns runs;
    loadCodes<Count, Width>(runs, from.source, from.placeFrom(rows.batch, rows.head, rows.row),
                            rows.wantsOwn());
    rows.row += Matrix::kRows;
    from.startFinding(rows.batch, rows.head, rows.row);
    convertCodes<Count, Width>(to, first, rows.count, runs, from.source, [&] {
      fetchIntoL2<Width>(from.source, from.place, rows.wantsOwn());
    });
  } else {
    if (!from.loaded.is(rows.batch, rows.head, rows.row) || from.loadedBegin != rows.begin ||
        from.loadedEnd != rows.end)
      loadCodes<Count, Width>(from.runs, from.source,
                              from.find(rows.batch, rows.head, rows.row + laneIndex()),
                              rows.wantsOwn());
    from.loaded.batch = -1;
    convertCodes<Count, Width>(to, first, rows.count, from.runs, from.source, [] {});
  }
}

// A tail is copied while the codes are converted.
template <int Count, int Width, Manner How, class T, int Rows, int Columns, class Codes, class Find,
          int Tail = Codes::kTail>
INLINE void moveRows(Shared<T, Rows, Columns> to, int first, Gathered<Codes, Find>& from,
                     RowSpan rows) {
  if constexpr (Tail == 0) {
    moveCodes<Count, Width, How>(to, first, from, rows);
  } else {
    constexpr int kCodes = Width - Tail;
    const Place at = How == kFrugal ? from.placeFrom(rows.batch, rows.head, rows.row)
                                    : from.find(rows.batch, rows.head, rows.row + laneIndex());
    if constexpr (Columns > kCodes)
      copyFound<Count, Tail, How>(Shared<T, Rows, Columns - kCodes>{to.address + 2 * kCodes * Rows},
                                  first, 0, rows.count,
                                  rowOrNull(from.source.tail, at, rows.wantsOwn()));
    moveCodes<Count, kCodes, How>(
        Shared<T, Rows, (Columns < kCodes ? Columns : kCodes)>{to.address}, first, from, rows);
    if constexpr (How != kFrugal) {
      asm volatile("cp.async.commit_group;" ::: "memory");
      asm volatile("cp.async.wait_group 0;" ::: "memory");
    }
  }
}

// The rows after these are found meanwhile, on the chance that they come next.
template <int Count, int Width, int Rows, class Codes, class Find, int Tail = Codes::kTail>
INLINE void prepareRows(Gathered<Codes, Find>& from, RowSpan rows) {
  loadCodes<Count, Width - Tail>(from.runs, from.source,
                                 from.placeFrom(rows.batch, rows.head, rows.row), rows.wantsOwn());
  from.loaded = {rows.batch, rows.head, rows.row};
  from.loadedBegin = rows.begin, from.loadedEnd = rows.end;
  from.startFinding(rows.batch, rows.head, rows.row + Rows);
}

// ---- Whole matrices -----------------------------------------------------------------------------

template <int Rows, int Width, int Warps, class From>
INLINE void prefetchGathered(From& from, int batch, int head, int row, int begin, int end) {
  using Own = Shares<Rows, Warps>;
  prepareRows<Own::kAtOnce, Width, Rows>(
      from, {batch, head, row + Own::first(), Own::count(0), begin, end});
}

template <int Width, int Warps, Manner How, class Matrix, class From>
INLINE void gatherRows(Matrix to, From& from, int batch, int head, int row, int begin, int end) {
  using Own = Shares<Matrix::kRows, Warps>;
  constexpr int kUnrolled = How == kFrugal ? 1 : 2;
  _Pragma("unroll kUnrolled") for (int done = 0; done < Own::kEach; done += 32) {
    const int first = Own::first() + done;
    moveRows<Own::kAtOnce, Width, How>(to, first, from,
                                       {batch, head, row + first, Own::count(done), begin, end});
  }
}

// Into a lockstep ring.
template <class Matrix, int Width, int Warps, bool Once, class Port, class From, class... At>
INLINE void copyTogether(Port& port, Slot slot, From& from, At... at) {
  gatherRows<Width, Warps, Once ? kOnce : kUsual>(port.template view<Matrix>(slot), from, at...);
}

// Makes a slot's barrier wait for what this warp has put there by its own loads and stores.
INLINE void includeOwnCopies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();
}

// Into a ring with barriers, by a producer.
template <class Matrix, int Width, int Warps, class Port, class From, class... At>
INLINE void copyForOthers(Port& port, Slot slot, From& from, At... at) {
  gatherRows<Width, Warps, kFrugal>(port.template view<Matrix>(slot), from, at...);
  includeOwnCopies(port.full(slot));
}

// Where a warp's runs of a matrix lie; `own` is its first row there. Every instruction here is one
// that the consumers can't issue, so each lane looks one run up, which serves several matrices.
// Looked has a bit for each index of a place that takes a look-up by row; the others are cheaper to
// work out again.
template <int Rows, int Run, int Looked, class From, int Runs>
INLINE void findRuns(Place (&at)[Runs], From& from, int batch, int head, int row, u32 own) {
  const u32 matrix = u32(row) / Rows % (32 / Runs), first = row - matrix * Rows;
  if (Looked != 0 && !from.found.is(batch, head, first)) {
    from.found = {batch, head, int(first)};
    from.place =
        from.find(batch, head, first + laneIndex() / Runs * Rows + own + laneIndex() % Runs * Run);
  }
  UNROLL for (int n = 0; n < Runs; ++n) {
    at[n] = from.find(batch, head, row + own + n * Run);
    if (Looked & 1) at[n].batch = __shfl_sync(~0u, from.place.batch, matrix * Runs + n);
    if (Looked & 2) at[n].head = __shfl_sync(~0u, from.place.head, matrix * Runs + n);
    if (Looked & 4) at[n].row = __shfl_sync(~0u, from.place.row, matrix * Runs + n);
  }
}

// As copyForOthers, by TMA, where each Run rows lie together. A run outside the bounds is sought
// outside the tensor, which gives zeros, and one that they cut is copied row by row. With Acquires,
// the slot is the upcoming one, so that the copy is ready to start when it comes free.
template <class Matrix, int Width, int Warps, int Run, int Looked, bool Acquires, class Port,
          class Map, class From>
INLINE void copyInRuns(Port& port, Slot slot, const Map& map, int batch, int head, int row,
                       int begin, int end, From& from) {
  using Own = Shares<Matrix::kRows, Warps>;
  constexpr int kBox = 128 / sizeof *from.source.data;
  if (!from.looksAhead && row >= begin && row + Matrix::kRows <= end) {
    Place at[Own::kEach / Run];
    findRuns<Matrix::kRows, Run, Looked>(at, from, batch, head, row, port.warp * Own::kEach);
    if (Acquires) port.acquire();
    return port.template copyBoxes<Matrix::kRows, Matrix::kColumns, Run, kBox>(
        slot, port.warp * Own::kEach, map, at);
  }
  if (Acquires) port.acquire();
  if (!from.looksAhead) from.found = {}, from.place = {}; // what follows needs their registers
  NO_UNROLL for (int done = 0; done < Own::kEach; done += 32) {
    const int first = Own::first() + done;
    const RowSpan rows{batch, head, row + first, Own::count(done), begin, end};
    const Place mine = from.looksAhead ? from.placeFrom(batch, head, rows.row)
                                       : from.find(batch, head, rows.row + laneIndex());
    const u32 present = __ballot_sync(~0u, rows.wantsOwn() && isInside(from.source, mine));
    const auto copyRun = [&](int lane, bool exists) {
      const auto of = [&](int x) { return __shfl_sync(~0u, exists ? x : -Run, lane); };
      const Place at[]{{of(mine.batch), of(mine.head), of(mine.row)}};
      port.template copyBoxes<Matrix::kRows, Matrix::kColumns, Run, kBox>(slot, first + lane, map,
                                                                          at);
    };
    if (present == ~0u >> (32 - Own::kAtOnce)) {
      UNROLL for (int lane = 0; lane < Own::kAtOnce; lane += Run)
        copyRun(lane, true);
      continue;
    }
    NO_UNROLL for (int lane = 0; lane < rows.count; lane += Run) {
      constexpr u32 kAll = ~0u >> (32 - Run);
      const u32 own = present >> lane & kAll;
      if (own != 0 && own != kAll) {
        copyFound<Run, Width, kFrugal>(port.template view<Matrix>(slot), first, lane, lane + Run,
                                       rowOrNull(from.source, mine, rows.wantsOwn()));
        includeOwnCopies(port.full(slot));
        continue;
      }
      copyRun(lane, own != 0);
    }
  }
}
