// The ops of stage 3.

def Tile_BufferOp : Tile_HostOp<"buffer", [MemoryEffects<[MemAlloc]>]> {
  let summary = "A tensor for kernels to store into: an output, or else part of the workspace";
  let description = [{
    ```mlir
    %out = tile.buffer : [B, H, M, 128] bf16
    ```
  }];
  let results = (outs Attn_Tensor:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_SummaryOp : Tile_HostOp<"summary", [Pure]> {
  let summary = "The least and greatest value in each cell of an integer input";
  let description = [{
    A cell has `cell[n]` elements along axis `n`. One pass over the table fills the summary, before
    any kernel; none is needed where a cell is one element.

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
    below its `first` counts as equal to it.
  }];
  let arguments = (ins Tile_Summary:$summary, Variadic<I32>:$first, Variadic<I32>:$last);
  let results = (outs AnyTypeOf<[I1, I32, I64]>:$low, AnyTypeOf<[I1, I32, I64]>:$high);
  let assemblyFormat = [{
    $summary `[` $first `]` `to` ` ` `[` $last `]` attr-dict `:` type($low) `,` type($high)
  }];
  let hasVerifier = 1;
}

def Tile_KernelOp : Tile_HostOp<"kernel", [
    NoTerminator, SingleBlock, NoRegionArguments, MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "One launch";
  let description = [{
    The values that the body uses from outside are the kernel's parameters.

    At stage 3 there is no grid, and the body runs once. At stage 4 each block of the grid runs it:
    first, together, the ops before the first `tile.role`, and then all the roles at once.
    `resident` blocks must fit on an SM together.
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
    /// Threads in a block: those of all the roles.
    int64_t getThreads();
  }];
}

def Tile_ItemsOp : Tile_Op<"items", [
    NoTerminator, SingleBlock, RecursiveMemoryEffects, HasParent<"KernelOp">]> {
  let summary = "A parallel loop over work items";
  let description = [{
    Runs its body, in any order, for each batch, each head and each run of `step` rows. The body
    gets the batch, the head, the first row, and `min(first + step, rows)`. The rows of every tile
    that depends on the first row are independent, so a schedule may cut an item into bands.

    ```mlir
    tile.items %B, %H, %M step 128 {
    ^bb0(%batch: i32, %head: i32, %row: i32, %rowEnd: i32):
    }
    ```
  }];
  let arguments = (ins I32:$batches, I32:$heads, I32:$rows, Tile_Count<16, 1024>:$step);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $batches `,` $heads `,` $rows `step` $step attr-dict-with-keyword custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_LoadOp : Tile_DeviceOp<"load", [MemoryEffects<[MemRead]>]> {
  let summary = "Reads rows of a tensor, with zeros past its last row and column";
  let description = [{
    ```mlir
    %keys = tile.load %k[%batch, %head, %row] : [B, H, N, 72] bf16 -> <128x80xbf16>
    ```
  }];
  let arguments = (ins Attn_Tensor:$source, I32:$batch, I32:$head, I32:$row);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $source `[` $batch `,` $head `,` $row `]` attr-dict `:` type($source) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_DeviceOp<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Writes a tile, less what lies past the tensor's last row and column";
  let description = [{
    A tensor of rank 3 takes a tile of one column, and `column` is then unused. For `wide`, see
    `tile.iota`.

    ```mlir
    tile.store %o, %out[%batch, %head, %row, %c0] : <128x64xbf16>, [B, H, M, 64] bf16
    ```
  }];
  let arguments = (ins Tile_Tile:$value, Attn_Tensor:$target, I32:$batch, I32:$head, I32:$row,
                       I32:$column, UnitAttr:$wide);
  let assemblyFormat = [{
    $value `,` $target `[` $batch `,` $head `,` $row `,` $column `]` (`wide` $wide^)? attr-dict
    `:` type($value) `,` type($target)
  }];
  let hasVerifier = 1;
}

def Tile_FillOp : Tile_DeviceOp<"fill", [Pure]> {
  let summary = "An `f32` tile with one value everywhere";
  let arguments = (ins F32:$value);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$value attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_IotaOp : Tile_DeviceOp<"iota", [Pure]> {
  let summary = "Consecutive `i32` indices, down one column or along one row";
  let description = [{
    ```mlir
    %i = tile.iota %row : <128x1xi32>
    %j = tile.iota %key : <1x64xi32>
    ```

    `wide` changes no value. It gives each thread runs of eight columns, not two, for 16-byte
    accesses. It is for kernels with no matmul, and there for all column indices and stores, or none.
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

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator, ParentOneOf<["MapOp", "SeekOp"]>]> {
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
  let summary = "The largest value of each row, ignoring NaN";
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
    multiple of 64.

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
  let summary = "`a * b + addend`, from 16-bit operands into `f32`";
  let description = [{
    At stage 4 this is `mma.sync`, by one warp, with `b` in shared memory.

    ```mlir
    %s = tile.matmul %q, %k transpose_b
        : !tile.tile<128x64xf16>, !tile.tile<32x64xf16> -> <128x32xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$a, Tile_Matrix:$b, UnitAttr:$transposeB,
                       Optional<Tile_Tile>:$addend);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $a `,` $b (`transpose_b` $transposeB^)? (`plus` $addend^ `:` type($addend))? attr-dict
    `:` type($a) `,` type($b) `->` type($result)
  }];
  let hasVerifier = 1;
}
