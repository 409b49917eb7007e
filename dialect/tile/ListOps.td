// Work that only the device can list, and the joining of its KV splits.

def Tile_SchedulerOp : Tile_HostOp<"scheduler", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Lists the tiles that each batch has, from lengths that only the device knows";
  let description = [{
    For each batch `b`, the regions give its tiles of rows, `t[b]`, at least 0, and the blocks of
    keys that one of them reads. Row 0 of the list begins with the number of rows that follow, as far
    as they fit, and goes on with the most blocks, the sum of `t[b]` times the blocks, and that of `t[b]` squared. In those,
    no count is above 1,024, and sums wrap. Each later row holds `b`, the tile, how many of the batch's come before it, `t[b]`, and what
    each region of `facts` gives for the batch.

    Batches come by falling blocks, to within a factor of 1.5, if all fit, and otherwise in order.
    Within a batch the last tile comes first, or with `front` the first.

    Meanwhile it `clears` the rows of packed buffers that belong to no batch, where two more regions
    give each batch's first row and its count of rows. If those add up to more than there are, some
    work may not be listed, so it fills all with NaN.

    ```mlir
    tile.scheduler %B to %list : [1, 4] i32 tiles {
    ^bb0(%b: i32):
      tile.yield %c1 : i32
    } blocks {
    ^bb0(%b: i32):
      %count = attn.lookup %counts[%b] : [B] i32
      tile.yield %count : i32
    }
    ```
  }];
  let arguments = (ins I32:$batches, Attn_Tensor:$list, Variadic<Attn_Tensor>:$packed,
                       UnitAttr:$front);
  let regions = (region SizedRegion<1>:$tileCount, SizedRegion<1>:$blockCount,
                        MaxSizedRegion<1>:$firstRow, MaxSizedRegion<1>:$rowCount,
                        VariadicRegion<SizedRegion<1>>:$facts);
  let assemblyFormat = [{
    $batches `to` $list (`front` $front^)? attr-dict `:` type($list)
    `tiles` custom<Body>($tileCount) `blocks` custom<Body>($blockCount)
    (`clears` $packed^ `:` custom<TensorTypes>(type($packed))
     `but` custom<Body>($firstRow) `for` custom<Body>($rowCount))?
    (`facts` custom<Bodies>($facts)^)?
  }];
  let hasVerifier = 1;
}

defvar Tile_splitting = (ins I32:$batches, I32:$workers, I32:$heads, I32:$partials,
                             Attn_Tensor:$items, Attn_Tensor:$merges, Tile_Count<16, 1024>:$step,
                             UnitAttr:$whole);
defvar Tile_splittingRegions = (region SizedRegion<1>:$rowCount, SizedRegion<1>:$blockCount,
                                       SizedRegion<1>:$finest);
defvar Tile_splittingFormat = [{
  $batches `to` $items `,` $merges `step` $step `workers` $workers `heads` $heads
  `partials` $partials (`whole` $whole^)? attr-dict `:` type($items)
  `rows` custom<Body>($rowCount) `blocks` custom<Body>($blockCount) `finest` custom<Body>($finest)
}];

def Tile_SplitOp : Tile_HostOp<"split", [
    MemoryEffects<[MemRead, MemWrite]>, AllTypesMatch<["items", "merges"]>]> {
  let summary = "Splits each batch's keys so that its work fills the GPU, and lists that work";
  let description = [{
    For each batch `b`, the regions give its rows, which make `t[b]` tiles of `step`; the blocks of
    keys that one tile reads; and the most splits that it can have, up to 256. Each tile gets `s[b]`
    splits, in proportion to its blocks, or with `whole` the most or one. The rule in
    `templates/splits.cuh` takes the proportion at which so many `workers` finish all `heads` soonest,
    of those that fit `items`, and leave at most `partials` partial results. With 0 workers, each tile
    gets the most. A split of a tile that has several leaves one; a batch's are numbered from `p[b]`,
    tile by tile. Batches are left out from the first whose whole tiles don't fit.

    | list | row 0 holds | a further row for each | holds |
    | --- | --- | --- | --- |
    | `items` | their number | split, the longer ones first | `b`, `512 p[b] + s[b]`, how many of the batch's come before it, `t[b] s[b]` |
    | `merges` | their number, and that of the batches | 8 rows of a batch with several splits | `b`, the first row, `step` times its first partial result plus its row there, `s[b]` |

    A tile's rows lie at the end of its partial results. With `many`, nothing is done for up to 32
    batches, which are left to a `tile.plan`.
  }];
  let arguments = !con(Tile_splitting, (ins UnitAttr:$many));
  let regions = Tile_splittingRegions;
  let assemblyFormat = !strconcat("(`many` $many^)?", Tile_splittingFormat);
  let hasVerifier = 1;
}

def Tile_PlanOp : Tile_OrderedOp<"plan", [
    HasParent<"KernelOp">, AllTypesMatch<["items", "merges", "list"]>]> {
  let summary = "The list of a `tile.split`, for a kernel's roles, and its number of items";
  let description = [{
    For up to 32 batches, each warp works the list out in its registers, and the kernel fills
    `merges`. For more, a `tile.split` has filled both. Then the next kernel may start.
  }];
  let arguments = Tile_splitting;
  let results = (outs Attn_Tensor:$list, I32:$count);
  let regions = Tile_splittingRegions;
  let assemblyFormat = Tile_splittingFormat;
  let hasVerifier = 1;
}

def Tile_EntryOp : Tile_DeviceOp<"entry", [Pure]> {
  let summary = "The four words of a work item, in the list of a `tile.split`";
  let description = [{
    Items count from 0. All the lanes of a warp must ask together.

    ```mlir
    %batch, %splits, %before, %count = tile.entry %items[%index] : [1, 4] i32
    ```
  }];
  let arguments = (ins Attn_Tensor:$list, I32:$index);
  let results = (outs I32:$batch, I32:$splits, I32:$before, I32:$count);
  let assemblyFormat = "$list `[` $index `]` attr-dict `:` type($list)";
  let hasVerifier = 1;
}

def Tile_SpillOp : Tile_OrderedOp<"spill"> {
  let summary = "An outer accumulator in each thread's local memory, which holds anything at first";
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_FoldOp : Tile_OrderedOp<"fold", [
    AllTypesMatch<["outer", "input", "result"]>, AllTypesMatch<["earlier", "own"]>]> {
  let summary = "Adds the output of a chunk of keys to that of the chunks before it";
  let description = [{
    `earlier` and `own` have a value for each row. Where `earlier` is 0, `outer` counts as 0.

        x = fma(outer, earlier, input * own)

    | `when` | `outer` becomes | the result |
    | --- | --- | --- |
    | is left out | | `x` |
    | holds | `x` | 0 |
    | doesn't hold | | `input * own` |
  }];
  let arguments = (ins Tile_Tile:$outer, Tile_Tile:$input, Tile_Tile:$earlier, Tile_Tile:$own,
                       Optional<I1>:$when);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = [{
    $outer `,` $input `by` $earlier `,` $own (`when` $when^)? attr-dict `:` type($result) `,` type($own)
  }];
  let hasVerifier = 1;
}

def Tile_MergeOp : Tile_HostOp<"merge", [
    MemoryEffects<[MemRead, MemWrite]>, AllTypesMatch<["shifts", "totals"]>,
    AttrSizedOperandSegments]> {
  let summary = "Joins the splits of each tile that has several, by their weights";
  let description = [{
    `merges` comes from a `tile.split`. A partial result is a split's output, and its LSE in two parts,
    since one near -1e9 has no bits left for a count of keys. For each head `h`, and the first `rows`
    rows of each entry, of which one is row `i` of batch `b`:

        w = exp(shifts) * totals       lse = log(sum(w))       o = sum(w * outputs) / sum(w)

    Where it `folds`, the outputs have not been divided by their totals, and the splits are added in
    order, with the roundings of `tile.fold`.

    A row that saw no key has an `o` of zero. Each target is an `attn.gather` of a buffer, which takes
    the row at `(b, h, i)` as in `tile.store`. One of rank 3 gets `lse`, and one of rank 4 what the
    region gives for `(o, lse, residual, b, h, i, column)`. The residual is what rounding a finite
    `lse` has lost, and otherwise zero.

    It `clears` the rows of packed buffers that none of the `batches` covers, with the regions of a
    `tile.scheduler`. A row becomes NaN if only batches that the lists leave out cover it.
  }];
  let arguments = (ins Attn_Tensor:$outputs, Attn_Tensor:$shifts, Attn_Tensor:$totals,
                       Attn_Tensor:$merges, I32:$rows, I32:$batches, Variadic<Attn_Tensor>:$targets,
                       Variadic<Attn_Tensor>:$packed, UnitAttr:$folds);
  let regions = (region SizedRegion<1>:$epilogue, MaxSizedRegion<1>:$firstRow,
                        MaxSizedRegion<1>:$rowCount);
  let assemblyFormat = [{
    $outputs `,` $shifts `,` $totals `by` $merges `rows` $rows `batches` $batches (`folds` $folds^)?
    `into` $targets attr-dict
    `:` type($outputs) `,` type($shifts) `,` type($merges) `->` custom<TensorTypes>(type($targets))
    custom<Body>($epilogue)
    (`clears` $packed^ `:` custom<TensorTypes>(type($packed))
     `but` custom<Body>($firstRow) `for` custom<Body>($rowCount))?
  }];
  let hasVerifier = 1;
}
