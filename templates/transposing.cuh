// ---- Hopper: gathered e4m3 values, which wgmma takes only transposed ----------------------------

// By a producer. A warp has 32 rows, and each of its lanes 8 columns of 16 at a time. Neighbouring
// lanes store those in different orders, or all would meet in one bank.
template <int Width, int Block, class Port, class Find>
INLINE void copyTransposed(Port& port, Slot slot, Gathered<View<e4m3, 4>, Find>& from, int batch,
                           int head, int row, int begin, int end) {
  const auto to = port.template view<Shared<e4m3, Width, Block>>(slot);
  const int first = 32 * port.warp, half = laneIndex() / 16, flipped = laneIndex() % 8;
  RowSpan rows{batch, head, row + first, 32, begin, end};
  if (first < Block) {
    const u8* mine = rowOrNull(from.source, from.placeFrom(batch, head, rows.row), rows.wantsOwn());
    mine = mine ? mine : zeroCodes;
    rows.row += Block;
    from.startFinding(batch, head, rows.row);
    UNROLL for (int done = 0; done < Width; done += 128) {
      const int column = done + laneIndex() % 16 * 8;
      u32 x[16][2];
      UNROLL for (int r = 0; r < 16; ++r)
        asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                     : "=r"(x[r][0]), "=r"(x[r][1])
                     : "l"(fromLane(mine, 16 * half + r) + min(column, Width - 8)));
      if (done == 0) fetchIntoL2<Width>(rowOrNull(from.source, from.place, rows.wantsOwn()));
      UNROLL for (int c = 0; c < 8; ++c) {
        u32 words[4];
        columnOfRows(words, c % 4 ^ flipped % 4,
                     [&](int r) { return flipped < 4 ? x[r][c / 4] : x[r][1 - c / 4]; });
        if (column < Width)
          storeShared(addressIn(to, column + (c ^ flipped), first / 16 + half), words);
      }
    }
  }
  includeOwnCopies(port.full(slot));
}
