// ---- The split-KV rule --------------------------------------------------------------------------

// How many KV splits each tile gets, as `tile.deal` specifies. A request has some tiles of rows,
// each of which reads `blocks` blocks of keys. The host compiles this too, in compiler/KvSplits.h,
// so it uses only INLINE, min, max and ceil.

// The most splits of a tile, where each has at least `least` blocks.
template <class Int> INLINE Int finestSplits(Int blocks, Int least, Int most) {
  return max(min(blocks / least, most), Int(1));
}

// A tile's share of `aim` splits, where all tiles have `work` blocks. With no work, the finest.
template <class Int>
INLINE Int shareOfSplits(Int blocks, Int finest, Int most, Int aim, double work) {
  const Int share = work > 0 ? Int(ceil(double(blocks) * aim / work)) : most;
  return max(min(finest, share), Int(1));
}

// The room that a tile's splits take in a wave of `target`, among `tiles` in all. Splits that would
// hold the wave up, and could be shorter, take more than it has.
template <class Int>
INLINE Int roomInWave(Int splits, const Int& blocks, const Int& finest, const Int& target,
                      const Int& tiles, const double& work) {
  const bool lags =
      2 * tiles > target && splits < finest && blocks * 2.0 * target > 3 * work * splits;
  return splits + (lags ? target : 0);
}

// The aims for one wave, in the order to try them. Shares are rounded up, so they leave room.
template <class Int> INLINE Int firstAim(Int target, Int tiles) {
  return max(target - tiles / 2, target / 2);
}
template <class Int> INLINE Int secondAim(Int target, Int tiles) {
  return max(target - tiles, target / 2);
}

// Where neither fits: enough waves that the last matters little.
template <class Int> INLINE Int lastAim(Int target, Int tiles) {
  return max(6 * target - 3 * tiles, 3 * target / 2);
}
