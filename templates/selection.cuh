// ---- Choosing keys ------------------------------------------------------------------------------

// A score lies in memory as its standing: an integer that is 0 for NaN, and rises as scores fall.
constexpr u32 kHiddenStanding = ~0u; // of minus infinity

INLINE u32 standingOf(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0)); // -0 ties with 0
  return score != score ? 0 : (int(bits) < 0 ? bits : bits ^ 0x7fffffff) + 0x007fffff;
}
INLINE float scoreAt(u32 standing) {
  const u32 bits = standing - 0x007fffff;
  return __uint_as_float(int(bits) < 0 ? bits : bits ^ 0x7fffffff);
}

// A row of scores is padded to whole runs of four.
INLINE int paddedKeys(const View<float, 2>& scores) { return (scores.sizes[1] + 3) & ~3; }

template <int Rows, int Columns>
INLINE void storeScores(const Tile<float, Rows, Columns>& in, const View<float, 2>& scores, int row,
                        int key) {
  const int column = laneIndex() % 4;
  u32* const out = reinterpret_cast<u32*>(scores.data) + (row + column) * scores.strides[0] + key;
  UNROLL for (int r = 0; r < in.R; ++r)
    if (column < Columns && key + rowOf(r) < paddedKeys(scores))
      out[rowOf(r)] = standingOf(in.x[r]);
}

// The ping-pong has named barriers 1 to 4, the teams below 6 to 13, and a producer 15.
template <int Warps> INLINE void awaitRole() {
  asm volatile("bar.sync 14, %0;" ::"n"(32 * Warps) : "memory");
}

// Rows of scores from `first` on, whose keys from `begin` up to `end` were stored.
struct ScoreRows {
  const View<float, 2>& scores;
  int first, begin, end;
};

// One of them. Of the hidden keys before `begin`, only the first `count` can be chosen, so a scan
// jumps from those to the stored ones. Past those, it finds hidden keys without end.
struct ScoreRow {
  const u32* standings;
  int begin, end;
  int head, gap, length; // the scan's steps before the jump, the keys that it leaves out, and all

  INLINE ScoreRow(const ScoreRows& rows, int row, int count)
      : standings(reinterpret_cast<const u32*>(rows.scores.data) +
                  (rows.first + row) * rows.scores.strides[0]),
        begin(rows.begin), end(max(min(rows.end, paddedKeys(rows.scores)), begin)),
        head(min((count + 3) & ~3, begin)), gap(begin - head), length(max(end, count) - gap) {}

  INLINE bool holds(int key) const { return u32(key - begin) < u32(end - begin); }
  INLINE u32 at(int key) const { return holds(key) ? standings[key] : kHiddenStanding; }
  INLINE int keyAt(int step) const { return step < head ? step : step + gap; }
};

// A warp reads so many runs of four keys in each lane at once.
constexpr int kRunsAtOnce = 8, kKeysAtOnce = 128 * kRunsAtOnce;

struct ScoreRuns {
  u32 x[kRunsAtOnce][4];

  INLINE void load(const ScoreRow& row, int step) {
    UNROLL for (int n = 0; n < kRunsAtOnce; ++n) {
      const int key = row.keyAt(step + 128 * n + 4 * laneIndex());
      uint4 run{kHiddenStanding, kHiddenStanding, kHiddenStanding, kHiddenStanding};
      if (row.holds(key)) run = *reinterpret_cast<const uint4*>(row.standings + key);
      x[n][0] = run.x, x[n][1] = run.y, x[n][2] = run.z, x[n][3] = run.w;
    }
  }
};

// Of the lanes up to this one.
INLINE u32 runningSum(u32 x) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, x, lanes);
    x += laneIndex() >= lanes ? earlier : 0;
  }
  return x;
}

// Counts of 256 digits, of which a lane has eight.
struct Histogram {
  u32 all[8], earlier[8]; // in the team's warps, and in those before this one
  u32 before;             // of all the lower lanes' digits
};

constexpr __device__ int teamSizeOf(int warps, int rows) {
  return rows > 1 && warps > 1 ? teamSizeOf(warps / 2, (rows + 1) / 2) : warps;
}

// Warps that share a row. Each has a stretch of it, in their order, and a histogram of its own.
template <int Warps, int Rows> struct Team {
  static constexpr int kSize = teamSizeOf(Warps, Rows), kTeams = Warps / kSize;
  int number, member;
  u32 first, own; // histograms

  INLINE explicit Team(u32 histograms) {
    const int warp = uniform(threadIdx.x / 32 % Warps);
    number = warp / kSize, member = warp % kSize;
    first = histograms + 1024 * kSize * number, own = first + 1024 * member;
  }

  INLINE void sync() const {
    if constexpr (kSize == 1)
      __syncwarp();
    else
      asm volatile("bar.sync %0, %1;" ::"r"(6 + number), "n"(32 * kSize) : "memory");
  }

  // This warp's stretch of `length` things, in whole steps.
  INLINE void share(int& begin, int& end, int length, int step) const {
    const int each = (length + kSize * step - 1) / (kSize * step) * step;
    begin = member * each, end = min(begin + each, length);
  }

  // Calls `visit` with each of this lane's runs, and its first key. The next ones load meanwhile.
  template <class Visit> INLINE void scan(const ScoreRow& row, Visit visit) const {
    int step, end;
    share(step, end, row.length, kKeysAtOnce);
    ScoreRuns next;
    next.load(row, step); // in any case, or ptxas keeps its registers through the whole kernel
    NO_UNROLL for (; step < end; step += kKeysAtOnce) {
      const ScoreRuns runs = next;
      if (step + kKeysAtOnce < end) next.load(row, step + kKeysAtOnce);
      UNROLL for (int n = 0; n < kRunsAtOnce; ++n)
        visit(runs.x[n], row.keyAt(step + 128 * n + 4 * laneIndex()));
    }
  }

  INLINE void setCounts(const u32* counts) const {
    storeShared(own + 32 * laneIndex(), counts),
        storeShared(own + 32 * laneIndex() + 16, counts + 4);
    __syncwarp();
  }
  INLINE void clear() const {
    const u32 zeros[8]{};
    setCounts(zeros);
  }
  // Unless the digit is over 255.
  INLINE void count(u32 digit) const {
    asm volatile("{ .reg .pred p; setp.lt.u32 p, %1, 256; @p red.shared.add.u32 [%0], 1; }" ::"r"(
                     own + 4 * digit),
                 "r"(digit)
                 : "memory");
  }
  INLINE Histogram total() const {
    Histogram counts{};
    sync();
    _Pragma("unroll 2") for (int other = 0; other < kSize; ++other) {
      u32 x[8];
      loadWords<8, 16>(x, first + 1024 * other + 32 * laneIndex());
      UNROLL for (int n = 0; n < 8; ++n)
        counts.all[n] += x[n], counts.earlier[n] += other < member ? x[n] : 0;
    }
    sync();
    u32 sum = 0;
    UNROLL for (int n = 0; n < 8; ++n)
      sum += counts.all[n];
    counts.before = runningSum(sum) - sum;
    return counts;
  }
};

// The standings from `low` to `high`, among which the last chosen key lies. All better keys are
// chosen, and `wanted` of those that tie with it in this range.
struct Boundary {
  u32 low, high, wanted, ties;
  u32 earlierBetter, earlierTies; // in the stretches before this warp's
};

// Narrows the range a byte at a time. Unless Exact, it stops where all of the range is wanted.
template <bool Exact, class Team>
INLINE Boundary findBoundary(const Team& team, const ScoreRow& row, int count) {
  Boundary at{0, ~0u, u32(count), 0, 0, 0};
  NO_UNROLL for (int shift = 24; shift >= 0 && (Exact || at.ties != at.wanted); shift -= 8) {
    team.clear();
    team.scan(row, [&](const u32* x, int) {
      UNROLL for (int n = 0; n < 4; ++n)
        team.count((x[n] - at.low) >> shift);
    });
    const Histogram counts = team.total();
    u32 digit = 0, better = 0, earlierBetter = 0, ties = 0, earlierTies = 0, sum = counts.before;
    UNROLL for (int n = 0; n < 8; ++n) {
      const bool isReached = sum < at.wanted;
      sum += counts.all[n];
      if (sum < at.wanted && (n < 7 || laneIndex() < 31))
        digit += 1, better += counts.all[n], earlierBetter += counts.earlier[n];
      else if (isReached)
        ties = counts.all[n], earlierTies = counts.earlier[n];
    }
    at.low += __reduce_add_sync(~0u, digit) << shift;
    at.high = at.low + ((1u << shift) - 1);
    at.wanted -= __reduce_add_sync(~0u, better);
    at.ties = __reduce_add_sync(~0u, ties);
    at.earlierBetter += __reduce_add_sync(~0u, earlierBetter);
    at.earlierTies = __reduce_add_sync(~0u, earlierTies);
  }
  return at;
}

// Lists the chosen keys in their order. Where not all ties are wanted, they must be counted.
template <bool CountsTies, class Team>
INLINE void listKeys(const Team& team, const ScoreRow& row, const Boundary& at, int* list) {
  u32 taken = at.earlierBetter + (CountsTies ? 0 : at.earlierTies), ties = at.earlierTies;
  team.scan(row, [&](const u32* x, int key) {
    const auto isTaken = [&](int n) { return CountsTies ? x[n] < at.low : x[n] <= at.high; };
    const auto isTie = [&](int n) { return CountsTies && x[n] == at.low; };
    u32 own = 0;
    UNROLL for (int n = 0; n < 4; ++n)
      own += isTaken(n) + (isTie(n) << 16);
    const u32 upTo = runningSum(own), all = __shfl_sync(~0u, upTo, 31);
    u32 place = taken + (CountsTies ? (upTo - own) % 65536 : upTo - own);
    u32 tie = ties + (upTo - own) / 65536;
    if (CountsTies) place += min(tie, at.wanted);
    UNROLL for (int n = 0; n < 4; ++n) {
      if (isTaken(n) || (isTie(n) && tie < at.wanted)) list[place++] = key + n;
      tie += isTie(n);
    }
    taken += CountsTies ? all % 65536 : all, ties += all / 65536;
  });
}

// Calls `visit` with some listed keys, and a byte of their standings. Lanes with none get -1 and
// 256.
template <class Visit>
INLINE void forEachKey(const ScoreRow& row, const int* list, int begin, int end, int shift,
                       Visit visit) {
  constexpr int kAtOnce = 4;
  NO_UNROLL for (int first = begin; first < end; first += 32 * kAtOnce) {
    int keys[kAtOnce];
    u32 digits[kAtOnce];
    UNROLL for (int n = 0; n < kAtOnce; ++n)
      keys[n] = first + 32 * n + laneIndex() < end ? list[first + 32 * n + laneIndex()] : -1;
    UNROLL for (int n = 0; n < kAtOnce; ++n)
      digits[n] = keys[n] < 0 ? 256 : row.at(keys[n]) >> shift & 255;
    UNROLL for (int n = 0; n < kAtOnce; ++n)
      visit(keys[n], digits[n]);
  }
}

// A radix sort from the lowest byte up, which keeps ties in their order. It ends in `from`.
template <int Count, class Team>
INLINE void sortKeys(const Team& team, const ScoreRow& row, int* from, int* to) {
  int begin, end;
  team.share(begin, end, Count, 32);
  NO_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    team.sync();
    team.clear();
    forEachKey(row, from, begin, end, shift, [&](int, u32 digit) { team.count(digit); });
    Histogram counts = team.total();
    UNROLL for (int n = 0; n < 8; ++n)
      counts.earlier[n] += counts.before, counts.before += counts.all[n];
    team.setCounts(counts.earlier); // where this warp's next key of each digit goes
    forEachKey(row, from, begin, end, shift, [&](int key, u32 digit) {
      u32 peers = ~0u, place;
      // NVRTC 12.4 crashes on nine such votes in a row.
      _Pragma("unroll 3") for (int bit = 0; bit < 9; ++bit) {
        const bool isSet = digit >> bit & 1;
        peers &= __ballot_sync(~0u, isSet) ^ (isSet ? 0 : ~0u);
      }
      const u32 counter = team.own + 4 * (digit % 256);
      loadWords<1, 4>(&place, counter);
      place += __popc(peers & ((1u << laneIndex()) - 1));
      __syncwarp();
      if (key >= 0) to[place] = key;
      if (key >= 0 && peers >> laneIndex() == 1)
        asm volatile("st.shared.u32 [%0], %1;" ::"r"(counter), "r"(place + 1) : "memory");
      __syncwarp();
    });
    int* const done = to;
    to = from, from = done;
  }
}

// As `tile.select`, by all of a role's warps. With a spare buffer, it sorts.
template <int Warps, int Rows, int Count, class... Spare>
INLINE void selectKeys(const ScoreRows& rows, u32 histograms, const View<int, 2>& chosen,
                       const Spare&... spare) {
  const Team<Warps, Rows> team(histograms);
  NO_UNROLL for (int r = team.number; r < Rows; r += team.kTeams) {
    const auto listIn = [&](const View<int, 2>& lists) {
      return lists.data + (rows.first + r) * lists.strides[0];
    };
    const ScoreRow row(rows, r, Count);
    const Boundary at = findBoundary<false>(team, row, Count);
    if (at.ties == at.wanted)
      listKeys<false>(team, row, at, listIn(chosen));
    else
      listKeys<true>(team, row, at, listIn(chosen));
    (sortKeys<Count>(team, row, listIn(chosen), listIn(spare)), ...);
  }
}

template <int Warps, int Rows>
INLINE void storeKth(const ScoreRows& rows, u32 histograms, int rank, const View<float, 3>& target,
                     int batch, int head, int first) {
  const Team<Warps, Rows> team(histograms);
  NO_UNROLL for (int r = team.number; r < min(Rows, target.sizes[2] - first); r += team.kTeams) {
    const Boundary at = findBoundary<true>(team, ScoreRow(rows, r, 0), max(rank, 1));
    if (team.member == 0 && laneIndex() == 0)
      *target.rowAt(batch, head, first + r) = scoreAt(at.low);
  }
}

// Each thread has several loads in flight. The target may have any strides.
template <int Warps, int Rows, int Count, class T, class F>
INLINE void storeSelected(const ScoreRows& rows, const View<int, 2>& chosen,
                          const View<T, 4>& target, int batch, int head, int first, F f) {
  constexpr int kThreads = 32 * Warps, kEach = (Rows * Count + kThreads - 1) / kThreads;
  constexpr int kAtOnce = kEach < 8 ? kEach : 8;
  const u32 total = min(Rows, target.sizes[2] - first) * Count;
  NO_UNROLL for (u32 base = threadIdx.x % kThreads; base < total; base += kAtOnce * kThreads) {
    int keys[kAtOnce];
    u32 standings[kAtOnce];
    UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const u32 at = min(base + n * kThreads, total - 1);
      keys[n] = chosen.data[(rows.first + at / Count) * chosen.strides[0] + at % Count];
      standings[n] = ScoreRow(rows, at / Count, 0).at(keys[n]);
    }
    UNROLL for (int n = 0; n < kAtOnce; ++n) {
      const u32 at = base + n * kThreads;
      if (at >= total) break;
      const int row = first + at / Count, column = at % Count;
      const auto x =
          f(scoreAt(standings[n]), keys[n] < rows.scores.sizes[1] ? keys[n] : -1, row, column);
      auto& element = target.rowAt(batch, head, row)[column * target.strides[3]];
      if constexpr (Format<T>::kPaired)
        element = u16(Format<T>::pack(x, x));
      else
        element = x;
    }
  }
}
