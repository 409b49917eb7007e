// ---- Merging KV splits --------------------------------------------------------------------------

// Four columns of a row: a sum of outputs, each weighted by exp(its shift - top) times its total,
// and of the weights.
struct Mixture {
  float top = -0x1.fffffep127f, total = 0, sum[4]{};

  INLINE void raiseTo(float higher) {
    const float shrink = fastExp(top - higher);
    top = higher, total *= shrink;
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] *= shrink;
  }

  // As a kernel folds its chunks, with the same roundings.
  INLINE void fold(float4 x, float shift, float own) {
    const float higher = fmaxf(top, shift), weight = fastExp(shift - higher);
    const float shrink = total == 0 ? 0 : fastExp(top - higher), terms[]{x.x, x.y, x.z, x.w};
    top = higher, total = fmaf(total, shrink, __fmul_rn(own, weight));
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] = folded(sum[c], shrink, terms[c], weight);
  }

  // Adds every `step`-th split from `first` on, eight at a time. Past the last, it takes that again
  // with no weight: a branch around each load would double the code, which is most of the time.
  template <bool Folds>
  INLINE void add(const float* outputs, u32 outputStride, const float* shifts, const float* totals,
                  u32 sumStride, int first, int step, int end) {
    constexpr int kAtOnce = 8;
    NO_UNROLL for (; first < end; first += step * kAtOnce) {
      float4 x[kAtOnce];
      float shift[kAtOnce], own[kAtOnce], higher = top;
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const u64 split = u32(min(first + step * n, end - 1));
        x[n] = *reinterpret_cast<const float4*>(outputs + split * outputStride);
        shift[n] = shifts[split * sumStride], own[n] = totals[split * sumStride];
      }
      if constexpr (Folds) {
        UNROLL for (int n = 0; n < kAtOnce; ++n)
          if (first + step * n < end) fold(x[n], shift[n], own[n]);
        continue;
      }
      UNROLL for (int n = 0; n < kAtOnce; ++n)
        higher = fmaxf(higher, shift[n]);
      raiseTo(higher);
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const float weight = fastExp(shift[n] - top) * (first + step * n < end ? own[n] : 0);
        total += weight;
        sum[0] += weight * x[n].x, sum[1] += weight * x[n].y;
        sum[2] += weight * x[n].z, sum[3] += weight * x[n].w;
      }
    }
  }

  INLINE void shareAmong(int lanes) {
    raiseTo(fmaxf(top, __shfl_xor_sync(~0u, top, lanes)));
    total += __shfl_xor_sync(~0u, total, lanes);
    UNROLL for (int c = 0; c < 4; ++c)
      sum[c] += __shfl_xor_sync(~0u, sum[c], lanes);
  }
};

template <class T, int Rank, class Find>
INLINE void storeMerged(const Gathered<View<T, Rank>, Find>& target, Place at, int column, float x,
                        float logSum) {
  if (!target.holds(at.batch, at.head, at.row)) return;
  auto* const row = target.rowAt(at.batch, at.head, at.row);
  if constexpr (Rank == 4)
    row[column * target.source.strides[3]] = encode<T>(x);
  else if (column == 0)
    *row = logSum;
}

// Behind persistent CTAs, the next kernel sets up as each SM comes free. Behind small ones it would
// crowd the SMs that come free first.
INLINE void awaitSplits() {
  if (kRoleWarps > 1) admitNextKernel();
  awaitPreviousKernel();
  if (kRoleWarps == 1) admitNextKernel();
}

// A warp takes 32 columns of one row at a time, and each of its quarters every fourth split. Where
// splits are few, or folded, the warps of a CTA take turns in doing all of its columns instead.
// The list is written before the attention's kernel lets this one start. So it reads its first
// entry, and runs `clear`, before it waits for that kernel. With nothing to merge, one warp waits.
template <int Step, int Width, bool Folds, class Clear, class Epilogue, class... Targets>
INLINE void mergeSplits(const View<float, 4>& outputs, const View<float, 3>& shifts,
                        const View<float, 3>& totals, const View<int, 2>& merges, int rows,
                        Clear clear, Epilogue epilogue, const Targets&... targets) {
  constexpr u32 kParts = (Width + 31) / 32, kTogether = kParts % 4 == 0 ? 4 : 2 - kParts % 2;
  const u32 heads = outputs.sizes[1], warps = blockDim.x / 32;
  if (heads == 0 || rows <= 0) return;
  const int4 header = entryOf(merges, 0);
  NO_UNROLL for (u32 turn = 0;; ++turn) {
    const u32 n = (turn * gridDim.x + blockIdx.x) * warps + threadIdx.x / 32, part = n % kParts;
    const u32 line = n / kParts, r = line % rows, head = line / rows % heads;
    const u32 index = line / rows / heads + 1;
    const int4 entry = entryOf(merges, min(index, u32(merges.sizes[0] - 1)));
    if (turn == 0) {
      clear(header.y);
      if (index > header.x && n != 0) return;
      if constexpr (kCapability == 90) awaitSplits();
    }
    if (index > header.x) return;
    const u32 partial = u32(entry.z) / Step, row = u32(entry.z) % Step + r;
    const int splits = entry.w;
    const bool few = Folds || splits <= 8;
    if (row >= Step || (few && (part + turn) % kTogether != 0)) continue;
    const int column =
        few ? part / kTogether * kTogether * 32 + laneIndex() * 4 : part * 32 + laneIndex() % 8 * 4;

    Mixture mixed;
    mixed.add<Folds>(outputs.rowAt(partial, head, row) + (column < Width ? column : 0),
                     outputs.strides[0], shifts.rowAt(partial, head, row),
                     totals.rowAt(partial, head, row), shifts.strides[0], few ? 0 : laneIndex() / 8,
                     few ? 1 : 4, splits);
    NO_UNROLL for (int lanes = few ? 32 : 8; lanes < 32; lanes *= 2)
      mixed.shareAmong(lanes);
    if (laneIndex() >= (few ? 8 * kTogether : 8)) continue;
    const Place at{entry.x, int(head), int(entry.y + r)};
    const float logSum = mixed.top + fastLog(mixed.total),
                factor = mixed.total == 0 ? 0 : fastReciprocal(mixed.total);
    const float residual =
        fabsf(logSum) < infinity() ? mixed.top - logSum + fastLog(mixed.total) : 0;
    UNROLL for (int c = 0; c < 4; ++c) {
      if (column + c >= Width) break;
      const float result = epilogue(__fmul_rn(mixed.sum[c], factor), logSum, residual, at.batch,
                                    at.head, at.row, column + c);
      (storeMerged(targets, at, column + c, result, logSum), ...);
    }
  }
}
