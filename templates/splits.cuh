// ---- The split-KV rule --------------------------------------------------------------------------

// How many KV splits each tile gets, as `tile.split` specifies: the fastest of kChoices ways. A
// warp tries one in each lane. The host compiles this too, in compiler/KvSplits.h, so it uses only
// INLINE, fminf, fmaxf, ceilf and fastReciprocal.

constexpr int kChoices = 32;

// A request's tiles of rows, the blocks of keys that each reads, and the most splits of one.
struct Demand {
  float tiles, blocks, finest;

  // With Whole, a tile has the most splits or none.
  template <bool Whole> INLINE float splitsAt(float perBlock) const {
    const float wanted = fmaxf(ceilf(blocks * perBlock), 1);
    return Whole && wanted > 1 ? finest : fminf(wanted, finest);
  }

  // The time of one split, in blocks. Starting an item takes one, and merging it two.
  INLINE float lengthAt(float splits) const {
    return blocks * fastReciprocal(splits) + (splits > 1 ? 3 : 1);
  }
};

// Splits for each block of keys, where all requests have so many `tiles`, with `work` blocks. The
// first choice splits nothing. The others aim at one to four waves, less some room for rounding up.
INLINE float splitsPerBlock(int choice, float tiles, float work, float wave) {
  const float room = fminf(tiles, 0.85F * wave) * (choice % 8 + 1) / 8;
  const int waves = choice / 8 + 1;
  return choice == 0 ? 0 : wave == 0 ? 1 : (waves * wave - room) * fastReciprocal(work);
}

// The work items of one choice.
struct Workload {
  float items = 0, partials = 0, lengths = 0, squares = 0, longest = 0;

  INLINE void add(Demand demand, float splits) {
    const float count = demand.tiles * splits, length = demand.lengthAt(splits);
    add({count, splits > 1 ? count : 0, count * length, count * length * length, length});
  }
  INLINE void add(const Workload& other) {
    items += other.items, partials += other.partials, lengths += other.lengths;
    squares += other.squares, longest = fmaxf(longest, other.longest);
  }

  // SMs that are left idle at the end give the others more of the memory's speed, so only a part of
  // their wait counts. With no `wave` to fill, more items are better.
  [[nodiscard]] INLINE float timeIn(float wave, float mostItems, float mostPartials) const {
    if (partials > 0 && (items > fminf(mostItems, 0x1p23F) || partials > mostPartials))
      return 0x1p127F;
    if (wave == 0) return fastReciprocal(items);
    const float waves = items * fastReciprocal(wave), even = lengths * fastReciprocal(wave);
    const float tail = waves > 1.001F ? ceilf(waves - 0.001F) - waves : 0;
    return 0.4F * even + 0.6F * fmaxf(longest, even + tail * squares * fastReciprocal(lengths));
  }
};
