// ---- Matmuls on 8-bit operands ------------------------------------------------------------------

// A warp's `a` has four codes in a word. From shared memory they are neighbours. From a `map` they
// are the columns that the thread has of each 16: see `transposeBlocks`.
template <> struct Format<e4m3> {
  using Word = u32;
  static constexpr bool kPaired = false;
  static INLINE u32 join(u16 low, u16 high) {
    u32 word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
    return word;
  }
  static INLINE u16 pack(float low, float high) {
    u16 pair;
    asm volatile("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
  }
};
template <> struct Format<i8> {
  using Word = u32;
  static constexpr bool kPaired = false;
};

// Of the elements that the whole grid takes together.
INLINE i64 firstOfGrid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 stepOfGrid() { return i64(gridDim.x) * blockDim.x; }

INLINE u32 takeDigit(u64& number, u32 base) {
  const u64 rest = number >> 32 == 0 ? u32(number) / base : number / base;
  const u32 digit = number - rest * base;
  number = rest;
  return digit;
}

// One byte of each of 16 rows' words. Row r goes to the place of a thread's column r in a word.
template <class Word> INLINE void columnOfRows(u32* words, int byte, Word wordOf) {
  const auto pair = [&](int r) {
    return __byte_perm(wordOf(r), wordOf(r + 1), 0x5140 + byte / 2 * 0x2222);
  };
  UNROLL for (int t = 0; t < 4; ++t)
    words[t] = __byte_perm(pair(2 * t), pair(8 + 2 * t), 0x5410 + byte % 2 * 0x2222);
}

// A thread transposes 16 rows of 8 columns, and a warp covers whole sectors on both sides.
template <int Width, int Block>
INLINE void transposeBlocks(const View<e4m3, 4>& from, const View<e4m3, 4>& to) {
  constexpr int kStrips = (Width + 31) / 32;
  const int blocks = (from.sizes[2] + Block - 1) / Block;
  const i64 count = i64(blocks) * from.sizes[0] * from.sizes[1] * (kStrips * Block / 4);
  NO_UNROLL for (i64 n = firstOfGrid(); n < count; n += stepOfGrid()) {
    u64 rest = n;
    const int within = takeDigit(rest, 4), group = takeDigit(rest, Block / 16);
    const int column = 8 * within + 32 * takeDigit(rest, kStrips);
    const int head = takeDigit(rest, from.sizes[1]), block = takeDigit(rest, blocks), batch = rest;
    if (column >= Width || batch * blocks + block >= to.sizes[0]) continue;
    const int first = block * Block + 16 * group;
    uint2 rows[16];
    UNROLL for (int r = 0; r < 16; ++r)
      rows[r] = first + r < from.sizes[2]
                    ? *reinterpret_cast<const uint2*>(from.rowAt(batch, head, first + r) + column)
                    : uint2{};
    UNROLL for (int c = 0; c < 8; ++c) {
      u32 words[4];
      columnOfRows(words, c % 4, [&](int r) { return c < 4 ? rows[r].x : rows[r].y; });
      store16Bytes(to.rowAt(batch * blocks + block, head, column + c) + 16 * group, words);
    }
  }
}

// A thread takes a run of 16 codes at a time.
template <int Width, int Bits, int Group, class Code, class Scale, class T>
INLINE void widenCodes(const Dequantized<Bits, Group, Code, Scale>& from, const View<T, 4>& to) {
  const i64 count = i64(to.sizes[0]) * to.sizes[1] * to.sizes[2] * (Width / 16);
  NO_UNROLL for (i64 n = firstOfGrid(); n < count; n += stepOfGrid()) {
    u64 rest = n;
    const int run = takeDigit(rest, Width / 16), row = takeDigit(rest, to.sizes[2]);
    const int head = takeDigit(rest, to.sizes[1]), batch = rest;
    u32 words[4]{}, pairs[8];
    UNROLL for (int i = 0; i < Bits / 2; ++i)
      words[i] =
          reinterpret_cast<const u32*>(from.codes.rowAt(batch, head, row))[run * Bits / 2 + i];
    float scale = 1;
    if constexpr (Group != 0) scale = lookUp(from.scales, batch, head, row, 16 * run / Group);
    UNROLL for (int i = 0; i < 8; ++i)
      pairs[i] = decodePair<T, Code, Bits, Group != 0>(words, i, scale);
    store16Bytes(to.rowAt(batch, head, row) + 16 * run, pairs);
    store16Bytes(to.rowAt(batch, head, row) + 16 * run + 8, pairs + 4);
  }
}
