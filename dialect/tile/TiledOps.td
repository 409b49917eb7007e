// The ops of stage 3.

def Tile_BufferOp : Tile_HostOp<"buffer", [MemoryEffects<[MemAlloc]>]> {
  let summary = "A tensor for kernels to store into: an output, or else part of the workspace";
  let description = [{
    With `times`, which an output can't have, the first size is that many times the type's. A
    `tiled` buffer holds sums in an order that suits the tensor cores' registers, so it can only be
    cleared, added to and collected.

    ```mlir
    %out = tile.buffer : [B, H, M, 128] bf16
    ```
  }];
  let arguments = (ins Optional<I32>:$times, UnitAttr:$tiled);
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "(`times` $times^)? (`tiled` $tiled^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_SummaryOp : Tile_HostOp<"summary", [Pure]> {
  let summary = "The least and greatest value in each cell of an input";
  let description = [{
    A cell has `cell[n]` elements along axis `n`. One pass over the table fills the summary, before
    any kernel; none is needed where a cell is one integer. Of floats, -0 counts as less than 0.

    ```mlir
    %documents = tile.summary %ids by [1, 128] : [B, N] i32
    ```
  }];
  let arguments = (ins Attn_Tensor:$table, DenseI64ArrayAttr:$cell);
  let results = (outs Tile_Summary:$result);
  let assemblyFormat = "$table `by` $cell attr-dict `:` type($table)";
  let hasVerifier = 1;
}

def Tile_RangeOp : Tile_DeviceOp<"range", [Pure, SameVariadicOperandSize]> {
  let summary = "Bounds on what `attn.lookup` can give for indices from `first` to `last`";
  let description = [{
    The least and greatest value in the cells that the clamped box touches. Where there are more
    than 64 such cells, the least and greatest of the type. An empty table gives zeros. A `last`
    below its `first` counts as equal to it. For floats, both are NaN where one of
    those cells holds a NaN, or where there are too many.
  }];
  let arguments = (ins Tile_Summary:$summary, Variadic<I32>:$first, Variadic<I32>:$last);
  let results = (outs AnyTypeOf<[I1, I32, I64, F32]>:$low, AnyTypeOf<[I1, I32, I64, F32]>:$high);
  let assemblyFormat = [{
    $summary `[` $first `]` `to` ` ` `[` $last `]` attr-dict `:` type($low) `,` type($high)
  }];
  let hasVerifier = 1;
}

def Tile_LeastOp : Tile_DeviceOp<"least", [Pure, SingleBlock]> {
  let summary = "The least `f32` that a region gives for the indices from `begin` up to `end`";
  let description = [{
    A warp tries 32 indices at a time. The result is NaN if any is, and infinity if there are none.

    ```mlir
    %floor = tile.least %row to %rowEnd {
    ^bb0(%i: i32):
      tile.yield %score : f32
    }
    ```
  }];
  let arguments = (ins I32:$begin, I32:$end);
  let results = (outs F32:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$begin `to` $end attr-dict-with-keyword custom<Body>($bodyRegion)";
  let hasVerifier = 1;
}

def Tile_KernelOp : Tile_HostOp<"kernel", [
    NoTerminator, SingleBlock, NoRegionArguments, MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "One launch";
  let description = [{
    The values that the body uses from outside are the kernel's parameters.

    At stage 3 there is no grid, and the body runs once. At stage 4 each block of the grid runs it:
    first, together, the ops before the first `tile.role`, and then all the roles at once.
    `resident` CTAs must fit on an SM together.
  }];
  let arguments = (ins Tile_ScheduleAttr:$schedule, Optional<I32>:$grid,
                       DefaultValuedAttr<Tile_Count<1, 32>, "1">:$resident,
                       OptionalAttr<Tile_Count<0, 1073741824>>:$sharedBytes);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $schedule (`grid` $grid^)? (`resident` $resident^)? (`shared` $sharedBytes^)?
    attr-dict-with-keyword custom<Body>($bodyRegion)
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Threads in a CTA: those of all the roles.
    int64_t getThreads();
  }];
}

def Tile_ItemsOp : Tile_Op<"items", [
    NoTerminator, SingleBlock, RecursiveMemoryEffects, AttrSizedOperandSegments,
    HasParent<"KernelOp">]> {
  let summary = "A parallel loop over work items";
  let description = [{
    Runs its body, in any order, for each batch, each head and each run of `step` rows. The body
    gets the batch, the head, the first row, and `min(first + step, rows)`. The rows of every tile
    that depends on the first row are independent, so a schedule may cut an item into bands, or into lower items.

    With a list from `tile.scheduler` or `tile.split`, only as many batches run as it has rows after its
    first. `front` says that a head's first rows
    take longest, not its last, `triangular` that each row sees a key more than the next, and `sliding` that all see a window
    of about one length. `together` asks for the heads of all batches to go in groups of so many, at least 1,
    of which the first also has those left over. None changes a result.

    A `tile.add_product` at the item's batch adds only to the same part of the buffer's heads as the item's head is of
    `heads`. With `splits`, each so many heads count as one for that.

    ```mlir
    tile.items %B, %H, %M step 128 {
    ^bb0(%batch: i32, %head: i32, %row: i32, %rowEnd: i32):
    }
    ```
  }];
  let arguments = (ins I32:$batches, I32:$heads, I32:$rows, Tile_Count<16, 1024>:$step,
                       Optional<Attn_Tensor>:$listed, Optional<I32>:$together,
                       Optional<I32>:$splits, UnitAttr:$front, UnitAttr:$sliding,
                       UnitAttr:$triangular);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $batches `,` $heads `,` $rows `step` $step (`listed` $listed^ `:` custom<Tensor>(type($listed)))?
    (`together` $together^)? (`splits` $splits^)? (`front` $front^)? (`sliding` $sliding^)?
    (`triangular` $triangular^)?
    attr-dict-with-keyword custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_LoadOp : Tile_DeviceOp<"load", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads rows of a tensor, with zeros past its last row and column";
  let description = [{
    A source that is an `attn.gather`, straight of a tensor or of its `attn.dequantize`, takes
    `within [begin, end]`, and no other does. Its rows outside that range are zeros, and not read.
    Up to 128 gathered rows of `f8E4M3FN` may be read `transposed`, as `tile.transpose` leaves a block.

    ```mlir
    %keys = tile.load %k[%batch, %head, %row] : [B, H, N, 72] bf16 -> <128x80xbf16>
    ```
  }];
  let arguments = (ins Attn_Tensor:$source, I32:$batch, I32:$head, I32:$row,
                       Variadic<I32>:$bounds, UnitAttr:$transposed);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $source `[` $batch `,` $head `,` $row `]` (`within` ` ` `[` $bounds^ `]`)?
    (`transposed` $transposed^)? attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_DeviceOp<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a tile, less what lies past the tensor's last row and column";
  let description = [{
    A tensor of rank 3 takes a tile of one column, and `column` is then unused. For `wide`, see
    `tile.iota`.

    A target may be an `attn.gather` of a buffer or an input. Each row then goes to its place, or
    nowhere if that is outside, and is rounded as by `attn.scatter`. The gather's own sizes don't count.

    At stage 4, `by` says how a matrix goes through a gather. Without it, each thread stores its own
    runs of columns, which takes a buffer of 16 or 32 bits.

    | `by` | stores | into |
    | --- | --- | --- |
    | `elements` | one element at a time | an input, which may have any strides, or a buffer |
    | `codes` | eight codes at a time, from a `wide` tile | a buffer of 8 bits |
    | `shuffled` | 16 bytes at a time, once lanes have exchanged them | a buffer of 16 bits |

    ```mlir
    tile.store %o, %out[%batch, %head, %row, %c0] : <128x64xbf16>, [B, H, M, 64] bf16
    ```
  }];
  let arguments = (ins Tile_Tile:$value, Attn_Tensor:$target, I32:$batch, I32:$head, I32:$row,
                       I32:$column, UnitAttr:$wide, OptionalAttr<Tile_StoreWay>:$way);
  let assemblyFormat = [{
    $value `,` $target `[` $batch `,` $head `,` $row `,` $column `]` (`wide` $wide^)?
    (`by` $way^)? attr-dict `:` type($value) `,` type($target)
  }];
  let builders = [OpBuilder<(ins "mlir::Value":$value, "mlir::Value":$target, "mlir::Value":$batch,
                                 "mlir::Value":$head, "mlir::Value":$row, "mlir::Value":$column,
                                 "bool":$wide), [{
    build($_builder, $_state, value, target, batch, head, row, column, wide, StoreWayAttr());
  }]>];
  let hasVerifier = 1;
}

def Tile_FillOp : Tile_DeviceOp<"fill", [Pure]> {
  let summary = "An `f32` tile with one value everywhere";
  let arguments = (ins F32:$value);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_LookupOp : Tile_DeviceOp<"lookup", [Pure]> {
  let summary = "A tile of `attn.lookup`s, whose indices rise by one along two axes of the table";
  let description = [{
    `indices` are those of the tile's first element. The tile has the table's type, except that
    booleans become `f16` zeros and ones. Where either axis is contiguous and aligned, 16-bit floats and booleans
    are read eight at a time. A `raw` one only starts those loads, and a `tile.arrange` alone uses it.

    ```mlir
    %bias = tile.lookup %table[%h, %row, %key] along 1, 2 : [H, M, N] bf16 -> <128x64xbf16>
    ```
  }];
  let arguments = (ins Attn_Tensor:$table, Variadic<I32>:$indices, Tile_Count<0, 7>:$rowAxis,
                       Tile_Count<0, 7>:$columnAxis, UnitAttr:$raw);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $table `[` $indices `]` `along` $rowAxis `,` $columnAxis (`raw` $raw^)? attr-dict
    `:` type($table) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_ArrangeOp : Tile_DeviceOp<"arrange", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Waits for a raw `tile.lookup`, and passes each element to the thread that holds it";
  let arguments = (ins Tile_Tile:$input);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_IotaOp : Tile_DeviceOp<"iota", [Pure]> {
  let summary = "Consecutive `i32` indices, down one column or along one row";
  let description = [{
    ```mlir
    %i = tile.iota %row : <128x1xi32>
    %j = tile.iota %key : <1x64xi32>
    ```

    A row of 4 numbers the columns of partial sums.

    `wide` changes no value. It gives each thread runs of eight columns, not two, for 16-byte
    accesses. It is for a kernel with no matmul, or such a branch that no tile enters or leaves, and there
    for all column indices and stores, or none.
  }];
  let arguments = (ins I32:$first, UnitAttr:$wide);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$first (`wide` $wide^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_MapOp : Tile_DeviceOp<"map", [Pure, SingleBlock, AttrSizedOperandSegments]> {
  let summary = "A pointwise function of tiles";
  let description = [{
    The region gets one element of each input; a size of 1 broadcasts. 16-bit inputs arrive as
    `f32`, and a yielded `f32` is rounded to the result's type.

    With `summing`, the second result is that operand plus the yielded values, before they are
    rounded, as four partial sums a row: column `c` goes to sum `c % 8 / 2`.

    ```mlir
    %p, %sums = tile.map %s summing %zeros : !tile.tile<128x4xf32>
        : !tile.tile<128x64xf32> -> <128x64xbf16>, !tile.tile<128x4xf32> {
    ^bb0(%x: f32):
      %y = math.exp2 %x : f32
      tile.yield %y : f32
    }
    ```
  }];
  let arguments = (ins Variadic<Tile_Tile>:$inputs, Optional<Tile_Tile>:$addend);
  let results = (outs Tile_Tile:$result, Optional<Tile_Tile>:$sums);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $inputs (`summing` $addend^ `:` type($addend))? attr-dict `:` type($inputs)
    `->` type($result) (`,` type($sums)^)? custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_YieldOp : Tile_Op<"yield", [
    Pure, Terminator,
    ParentOneOf<["SchedulerOp", "SplitOp", "PlanOp", "MapOp", "LeastOp", "MergeOp", "SeekOp", "SeekOnOp",
                 "TabulateOp", "StoreSelectedOp"]>]> {
  let summary = "Gives the value of a region for one element";
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

class Tile_RowReduction<string mnemonic> : Tile_DeviceOp<mnemonic, [Pure, InferTypeOpAdaptor]> {
  let arguments = (ins Tile_Tile:$input);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}
def Tile_RowMaxOp : Tile_RowReduction<"row_max"> {
  let summary = "The largest value of each row, ignoring NaN unless it has `propagate_nan`";
  let arguments = (ins Tile_Tile:$input, UnitAttr:$propagateNan);
  let assemblyFormat = "$input (`propagate_nan` $propagateNan^)? attr-dict `:` type($input)";
}
def Tile_RowSumOp : Tile_RowReduction<"row_sum"> { let summary = "The sum of each row"; }

def Tile_AnyOp : Tile_DeviceOp<"any", [Pure]> {
  let summary = "Whether any element of an `i1` tile is true";
  let description = [{
    A GPU decides this for each warp's rows apart, so both outcomes must be right for a row whose
    own elements are false, and a branch on it must not synchronize.
  }];
  let arguments = (ins Tile_Tile:$input);
  let results = (outs I1:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Tile_MostOp : Tile_DeviceOp<"most", [Pure]> {
  let summary = "Whether more than half of an `i1` tile is true";
  let description = [{
    A GPU decides this for each warp's rows apart, so both outcomes must be right for any row, and a
    branch on it must not synchronize.
  }];
  let arguments = (ins Tile_Tile:$input);
  let results = (outs I1:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Tile_KeepColumnsOp : Tile_DeviceOp<"keep_columns", [
    Pure, AttrSizedOperandSegments, AllTypesMatch<["input", "result"]>]> {
  let summary = "Keeps a range of columns in each row, and puts minus infinity, or `zeros`, elsewhere";
  let description = [{
    Column `c` of row `r` stays if `begin[r] <= c < end[r]`. A missing bound holds always.

    ```mlir
    %masked = tile.keep_columns %s to %ends : !tile.tile<128x1xi32> : <128x64xf32>
    ```
  }];
  let arguments = (ins Tile_Tile:$input, Optional<Tile_Tile>:$begin, Optional<Tile_Tile>:$end,
                       UnitAttr:$zeros);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $input (`from` $begin^ `:` type($begin))? (`to` $end^ `:` type($end))? (`zeros` $zeros^)?
    attr-dict `:` type($input)
  }];
  let hasVerifier = 1;
}

def Tile_Matrix : AnyTypeOf<[Tile_Tile, Tile_Shared]>;

def Tile_SliceOp : Tile_DeviceOp<"slice", [Pure]> {
  let summary = "Part of a matrix; nothing is copied";
  let description = [{
    Offsets are multiples of 16. In registers they are constants. In shared memory the column is a
    multiple of 64, and a part that starts within a panel ends there.

    ```mlir
    %high = tile.slice %s[%c0, %c64] : !tile.tile<64x128xf32> -> !tile.tile<64x64xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$input, I32:$row, I32:$column);
  let results = (outs Tile_Matrix:$result);
  let assemblyFormat = [{
    $input `[` $row `,` $column `]` attr-dict `:` type($input) `->` type($result)
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Tile_MatmulOp : Tile_DeviceOp<"matmul", [MemoryEffects<[MemRead]>]> {
  let summary = "`a * b + addend`, in `f32`";
  let description = [{
    At stage 4 this is `mma.sync`, by one warp, with `b` in shared memory. Operands have one 16-bit
    type, or `b` is `!tile.code` that is widened to it. Or both are `f8E4M3FN`, or with no addend both `i8`:
    that takes `transpose_b`, and a multiple of 32 columns. At stage 3, an addend of one row goes to
    every row. A `mirrored` product of `f32`, with `transpose_b`, has the bits that it would have with `a` and `b`
    swapped. Those of other types always do.

    ```mlir
    %s = tile.matmul %q, %k transpose_b
        : !tile.tile<128x64xf16>, !tile.tile<32x64xf16> -> <128x32xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$a, Tile_Matrix:$b, UnitAttr:$transposeB,
                       Optional<Tile_Tile>:$addend, UnitAttr:$mirrored);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $a `,` $b (`transpose_b` $transposeB^)? (`mirrored` $mirrored^)?
    (`plus` $addend^ `:` type($addend))? attr-dict
    `:` type($a) `,` type($b) `->` type($result)
  }];
  let hasVerifier = 1;
}
