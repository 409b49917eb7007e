// What a backward pass needs: sums that many work items add to, and weights before their rounding.

def Tile_ClearOp : Tile_HostOp<"clear", [MemoryEffects<[MemWrite]>]> {
  let summary = "Fills a buffer with zeros";
  let arguments = (ins Attn_Tensor:$buffer);
  let assemblyFormat = "$buffer attr-dict `:` type($buffer)";
  let hasVerifier = 1;
}

def Tile_ClearRowsOp : Tile_DeviceOp<"clear_rows", [MemoryEffects<[MemWrite]>]> {
  let summary = "A warpgroup fills 64 rows of a tiled buffer with zeros, from a multiple of 64 on";
  let arguments = (ins Attn_Tensor:$sums, I32:$batch, I32:$head, I32:$row);
  let assemblyFormat = "$sums `[` $batch `,` $head `,` $row `]` attr-dict `:` type($sums)";
  let hasVerifier = 1;
}

def Tile_AddProductOp : Tile_DeviceOp<"add_product", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Adds `transpose(a) * b` to rows of a tiled buffer, in any order with other items";
  let description = [{
    Rows from `end` on are dropped, and so is what lies past the last column. `row` isn't negative, and
    `end` lies within the buffer. The product runs down the item's rows, so a schedule's bands must share it.
    At stage 4 its operands are in lockstep rings, and all the instances take the one product together.
  }];
  let arguments = (ins Tile_Matrix:$a, Tile_Matrix:$b, Attn_Tensor:$sums, I32:$batch, I32:$head,
                       I32:$row, I32:$end);
  let assemblyFormat = [{
    $a `,` $b `to` $sums `[` $batch `,` $head `,` $row `]` `before` $end attr-dict
    `:` type($a) `,` type($b) `,` type($sums)
  }];
  let hasVerifier = 1;
}

def Tile_AddOp : Tile_OrderedOp<"add"> {
  let summary = "Adds a warpgroup's tile to a tiled buffer, atomically";
  let description = [{ Its rows are as `tile.add_product` takes them, and `column` is a multiple of 16. }];
  let arguments = (ins Tile_Tile:$value, Attn_Tensor:$sums, I32:$batch, I32:$head, I32:$row,
                       I32:$column, I32:$end);
  let assemblyFormat = [{
    $value `to` $sums `[` $batch `,` $head `,` $row `,` $column `]` `before` $end attr-dict
    `:` type($value) `,` type($sums)
  }];
  let hasVerifier = 1;
}

def Tile_CollectOp : Tile_DeviceOp<"collect", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads rows of a tiled buffer";
  let arguments = (ins Attn_Tensor:$sums, I32:$batch, I32:$head, I32:$row);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $sums `[` $batch `,` $head `,` $row `]` attr-dict `:` type($sums) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_ResidueOp : Tile_DeviceOp<"residue", [Pure]> {
  let summary = "What rounding an `f32` tile to 16 bits took off, in another 16 bits";
  let description = [{
    Its bits may be in any code, so only `tile.restore` can read it. Together they keep a tile in the
    registers that a matmul's operand has anyway, and as many again.

    ```mlir
    %rest = tile.residue %p, %rounded : <64x64xf32>, <64x64xf16> -> <64x64xbf16>
    ```
  }];
  let arguments = (ins Tile_Tile:$exact, Tile_Tile:$rounded);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "operands attr-dict `:` type($exact) `,` type($rounded) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_RestoreOp : Tile_DeviceOp<"restore", [Pure]> {
  let summary = "The tile that was rounded, from its `tile.residue`, to at least 8 more bits";
  let arguments = (ins Tile_Tile:$rounded, Tile_Tile:$residue);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "operands attr-dict `:` type($rounded) `,` type($residue) `->` type($result)";
  let hasVerifier = 1;
}

def Tile_AtomicAddOp : Tile_DeviceOp<"atomic_add", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Adds each value to the element of a buffer that its place names, atomically";
  let description = [{
    `places` broadcast to the values, and count elements in row-major order; only `tile.convert` reads such
    a buffer. One column of places for wider values gives each row's first, a multiple of 16 into a row of the buffer,
    and the later columns follow it; those past that row's end must be zeros. Values for one place may be added together first. The buffer's type says how they are added:

    | `sums` | becomes |
    | --- | --- |
    | `f32` | the sum, rounded in any order |
    | one `i32` | the bits of the largest magnitude, whatever the places are |
    | `i64` | the sum in units of 2^-34 of the power of two above `largest`, which no order changes |
  }];
  let arguments = (ins Tile_Tile:$values, Tile_Tile:$places, Attn_Tensor:$sums,
                       Optional<Attn_Tensor>:$largest);
  let assemblyFormat = [{
    $values `at` $places `to` $sums (`under` $largest^ `:` custom<Tensor>(type($largest)))? attr-dict
    `:` type($values) `,` type($places) `,` type($sums)
  }];
  let hasVerifier = 1;
}

def Tile_ConvertOp : Tile_HostOp<"convert", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Rounds what `tile.atomic_add` has added up, into a buffer of the same sizes";
  let description = [{
    Sums with `times` are so many copies, which are added together. Where `largest` isn't finite, every
    element is NaN.
  }];
  let arguments = (ins Attn_Tensor:$target, Attn_Tensor:$sums, Optional<Attn_Tensor>:$largest);
  let assemblyFormat = [{
    $sums `to` $target (`under` $largest^ `:` custom<Tensor>(type($largest)))? attr-dict
    `:` type($sums) `,` type($target)
  }];
  let hasVerifier = 1;
}
