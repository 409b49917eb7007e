// Choosing keys. A work item leaves its queries' scores in rows of a buffer, and then selects among them.

def Tile_StoreScoresOp : Tile_DeviceOp<"store_scores", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes each column of a tile into a row of scores";
  let description = [{
    `scores[row + c, key + r] = value[r, c]`, less what lies past the last key. The tile has 1 or 4 columns.
    The buffer's bits may be in any code, so only `tile.select`, `tile.store_selected` and `tile.store_kth` read it.

    ```mlir
    tile.store_scores %totals, %scores[%row, %key] : <128x4xf32>, [1, N] f32
    ```
  }];
  let arguments = (ins Tile_Tile:$value, Attn_Tensor:$scores, I32:$row, I32:$key);
  let assemblyFormat = [{
    $value `,` $scores `[` $row `,` $key `]` attr-dict `:` type($value) `,` type($scores)
  }];
  let hasVerifier = 1;
}

def Tile_SelectOp : Tile_DeviceOp<"select", [
    MemoryEffects<[MemRead, MemWrite]>, AttrSizedOperandSegments]> {
  let summary = "Lists the best keys of some rows of scores, as `attn.top_k` does";
  let description = [{
    It fills the same rows of `chosen`. Only the keys from `begin` up to `end`, both multiples of 4, are
    read. The others count as minus infinity, and so do those past the last, which may be listed too. Sorting takes
    a second buffer like `chosen`.

    At stage 4 all the instances of a role do it together, by a radix select. Each of their warps
    takes 1,024 bytes of a scratch area for its histogram.

    ```mlir
    tile.select %scores[%row] rows 4 within [%begin, %end] to %chosen : [1, N] f32, [1, 2048] i32
    ```
  }];
  let arguments = (ins Attn_Tensor:$scores, Attn_Tensor:$chosen, I32:$row, I32:$begin, I32:$end,
                       Tile_Count<1, 64>:$rows, Optional<Attn_Tensor>:$spare,
                       Optional<Tile_Scratch>:$scratch);
  let assemblyFormat = [{
    $scores `[` $row `]` `rows` $rows `within` ` ` `[` $begin `,` $end `]` `to` $chosen
    (`via` $scratch^)? attr-dict `:` type($scores) `,` type($chosen)
    (`sorted` `with` $spare^ `:` custom<Tensor>(type($spare)))?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{ static constexpr int64_t kHistogramBytes = 1024; }];
}

def Tile_StoreSelectedOp : Tile_DeviceOp<"store_selected", [
    MemoryEffects<[MemRead, MemWrite]>, SingleBlock]> {
  let summary = "Writes a function of the keys that a `tile.select` has listed";
  let description = [{
    The region gets each listed key's score and index, which is -1 past the last key, and its row and column
    in the target. Rows past the target's last are dropped. At stage 4 all the instances of a role share the work.
  }];
  let arguments = (ins Attn_Tensor:$scores, Attn_Tensor:$chosen, I32:$row, I32:$begin, I32:$end,
                       Tile_Count<1, 64>:$rows, Attn_Tensor:$target, I32:$batch, I32:$head,
                       I32:$targetRow);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $chosen `[` $row `]` `rows` $rows `of` $scores `within` ` ` `[` $begin `,` $end `]`
    `to` $target `[` $batch `,` $head `,` $targetRow `]` attr-dict
    `:` type($chosen) `,` type($scores) `,` type($target) custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_StoreKthOp : Tile_DeviceOp<"store_kth", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Writes the `rank`-th largest of each of some rows of scores";
  let description = [{
    It reads the scores as `tile.select` does, and shares the work out alike. A `rank` below 1 counts as 1. Rows
    past the target's last are dropped.
  }];
  let arguments = (ins Attn_Tensor:$scores, I32:$row, I32:$begin, I32:$end, Tile_Count<1, 64>:$rows,
                       I32:$rank, Attn_Tensor:$target, I32:$batch, I32:$head, I32:$targetRow,
                       Optional<Tile_Scratch>:$scratch);
  let assemblyFormat = [{
    $rank `of` $scores `[` $row `]` `rows` $rows `within` ` ` `[` $begin `,` $end `]`
    `to` $target `[` $batch `,` $head `,` $targetRow `]` (`via` $scratch^)? attr-dict
    `:` type($scores) `,` type($target)
  }];
  let hasVerifier = 1;
}

def Tile_BarrierOp : Tile_OrderedOp<"barrier"> {
  let summary = "Waits for all the instances of this role, and sees what they have stored";
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}
