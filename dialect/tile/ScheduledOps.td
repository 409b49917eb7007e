// The ops that stage 4 adds.

// ---- The host's plan ---------------------------------------------------------------------------

def Tile_ProcessorsOp : Tile_HostOp<"processors", [Pure]> {
  let summary = "The number of SMs of the device in use";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_TensorMapOp : Tile_HostOp<"tensor_map", [Pure]> {
  let summary = "The tensor map by which TMA moves `rows` rows at a time";
  let description = [{
    A `packed` map is of a tensor with one batch. An op that uses it gives, in the batch's place, the row at
    which its sequence ends: later rows read as zeros, and aren't written. That end lies within the tensor,
    and the op's own row isn't negative.
  }];
  let arguments = (ins Attn_Tensor:$tensor, Tile_Count<8, 256>:$rows, UnitAttr:$packed);
  let results = (outs Tile_TensorMap:$result);
  let assemblyFormat = "$tensor `rows` $rows (`packed` $packed^)? attr-dict `:` type($tensor)";
  let hasVerifier = 1;
}

def Tile_CounterOp : Tile_HostOp<"counter", [MemoryEffects<[MemAlloc]>]> {
  let summary = "Eight bytes of workspace for `tile.next_work`, which need no clearing";
  let results = (outs Tile_Counter:$result);
  let assemblyFormat = "attr-dict";
}

// ---- CTAs and roles ----------------------------------------------------------------------------

def Tile_CtaOp : Tile_DeviceOp<"cta", [Pure]> {
  let summary = "This CTA's index in the grid";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_NextWorkOp : Tile_OrderedOp<"next_work"> {
  let summary = "The next of the work indices `0` to `total - 1`, which all CTAs share";
  let description = [{ A launch must take exactly `total` of them, or none. }];
  let arguments = (ins Tile_Counter:$counter, I32:$total);
  let results = (outs I32:$result);
  let assemblyFormat = "$counter `of` $total attr-dict";
}

def Tile_SeekOp : Tile_DeviceOp<"seek", [Pure, SingleBlock]> {
  let summary = "The first index from `begin` up for which a test holds, or else `end`";
  let description = [{
    A warp tests 32 indices at a time. The result is `end` also where `begin` lies past it.

    ```mlir
    %next = tile.seek %from to %end {
    ^bb0(%block: i32):
      tile.yield %mayBeVisible : i1
    }
    ```
  }];
  let arguments = (ins I32:$begin, I32:$end);
  let results = (outs I32:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$begin `to` $end attr-dict-with-keyword custom<Body>($bodyRegion)";
  let hasVerifier = 1;
}

def Tile_SeekOnOp : Tile_DeviceOp<"seek_on", [Pure, SingleBlock]> {
  let summary = "A `tile.seek` that goes on from the one before, and tests no index twice";
  let description = [{
    Indices before `tested` have been tested. Of the last 32, `passed` has a bit for each that holds and is
    yet to be given. The results are the next index, or else `end`, and those two anew.

    ```mlir
    %next, %tested2, %passed2 = tile.seek_on %tested, %passed to %end {
    ^bb0(%block: i32):
      tile.yield %mayBeVisible : i1
    }
    ```
  }];
  let arguments = (ins I32:$tested, I32:$passed, I32:$end);
  let results = (outs I32:$next, I32:$nowTested, I32:$nowPassed);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$tested `,` $passed `to` $end attr-dict-with-keyword custom<Body>($bodyRegion)";
  let hasVerifier = 1;
}

def Tile_RoleOp : Tile_OrderedOp<"role", [NoTerminator, SingleBlock, HasParent<"KernelOp">]> {
  let summary = "Warps that run one program";
  let description = [{
    `count` instances run the body, each as one logical thread of `warps` warps, and get their
    number, which is uniform in a warp. An instance that is `solo` runs in its first warp alone,
    and can't hold tiles. `registers` is each thread's budget, where roles trade registers.

    ```mlir
    tile.role "consumer" count 2 warps 4 registers 232 {
    ^bb0(%instance: i32):
    }
    ```
  }];
  let arguments = (ins StrAttr:$name, Tile_Count<1, 32>:$count, Tile_Count<1, 4>:$warps,
                       OptionalAttr<Tile_Count<24, 256>>:$registers, UnitAttr:$solo);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $name `count` $count `warps` $warps (`registers` $registers^)? (`solo` $solo^)?
    attr-dict-with-keyword custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_StartOp : Tile_OrderedOp<"start", [HasParent<"KernelOp">]> {
  let summary = "Makes the rings ready, and waits for the stream's earlier work";
  let description = [{
    What comes before it may overlap the previous kernel. A kernel whose rings aren't in lockstep
    needs it after them and before its roles. It lets the next kernel start too, unless it `holds`
    that back for a `tile.plan` to do.
  }];
  let arguments = (ins UnitAttr:$holds);
  let assemblyFormat = "(`holds` $holds^)? attr-dict";
}

// ---- Rings -------------------------------------------------------------------------------------

def Tile_RingOp : Tile_OrderedOp<"ring", [HasParent<"KernelOp">]> {
  let summary = "A first-in, first-out ring of buffers in shared memory";
  let description = [{
    Declares `banks` separate rings, each of `depth` slots of `bytes` bytes. A slot goes round
    through `acquire`, `publish`, `await` and `release`. One instance writes; each of `readers`
    instances awaits and releases every slot.

    In a `lockstep` ring, every instance of the kernel's only role both writes and reads: they make
    each copy together, and each `await` is a barrier for them all. `acquire` can't wait there, so
    every instance must have released the slot before the last such barrier.

    ```mlir
    %blocks = tile.ring depth 5 bytes 32768 banks 1 readers 2
    ```
  }];
  let arguments = (ins Tile_Count<1, 32>:$depth, Tile_Count<1024, 1048576>:$bytes,
                       Tile_Count<1, 8>:$banks, Tile_Count<1, 32>:$readers, UnitAttr:$lockstep,
                       OptionalAttr<Tile_Count<0, 1073741824>>:$offset,
                       OptionalAttr<Tile_Count<0, 1073741824>>:$controlOffset);
  let results = (outs Tile_Ring:$result);
  let assemblyFormat = [{
    `depth` $depth `bytes` $bytes `banks` $banks `readers` $readers (`lockstep` $lockstep^)?
    (`at` $offset^)? (`control` $controlOffset^)? attr-dict
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// For each slot: two barriers, and a message of four integers.
    static constexpr int64_t kControlBytes = 32;
    int64_t getBufferBytes() { return getBanks() * getDepth() * getBytes(); }
    int64_t getControlBytes() {
      return getLockstep() ? 0 : getBanks() * getDepth() * kControlBytes;
    }
  }];
}

def Tile_OpenOp : Tile_OrderedOp<"open", [HasParent<"RoleOp">]> {
  let summary = "This instance's position in one bank of a ring, at its first slot";
  let description = [{
    A port keeps one position for `acquire` and another for `await`.
  }];
  let arguments = (ins Tile_Ring:$ring, I32:$bank);
  let results = (outs Tile_Port:$result);
  let assemblyFormat = "$ring `[` $bank `]` attr-dict";
  let hasVerifier = 1;
}

// Uses a port, which must come straight from `tile.open`.
def Tile_UsesPort : NativeOpTrait<"UsesPort"> { let cppNamespace = "::attnc::tile"; }
class Tile_PortOp<string mnemonic> : Tile_OrderedOp<mnemonic, [Tile_UsesPort]>;

def Tile_AcquireOp : Tile_PortOp<"acquire"> {
  let summary = "The next slot to write, once every reader has released it";
  let description = [{
    With `deferred`, the waiting is left to the next op, a `tile.copy` of gathered runs into the slot,
    which first looks its rows up.
  }];
  let arguments = (ins Tile_Port:$port, UnitAttr:$deferred);
  let results = (outs Tile_Slot:$slot);
  let assemblyFormat = "$port (`deferred` $deferred^)? attr-dict";
  let hasVerifier = 1;
}

def Tile_PublishOp : Tile_PortOp<"publish"> {
  let summary = "Hands a slot to its readers, who get it when the copies into it have landed";
  let description = [{
    Slots are published in the order of acquiring. One that no copy filled holds garbage. One lane
    publishes for each warp. With `converged` it first waits for the other lanes, as it must where they
    have written something for a matmul to read.
  }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, UnitAttr:$converged);
  let assemblyFormat = "$port `[` $slot `]` (`converged` $converged^)? attr-dict";
}

def Tile_FenceOp : Tile_OrderedOp<"fence"> {
  let summary = "Lets asynchronous matmuls see what threads have written to shared memory";
  let description = [{
    A proxy fence. Between a `tile.write` or `tile.tabulate` and a matmul that reads that slot, there must
    be one: the writer's before it publishes, or the reader's after it awaits. The writer's waits for its
    stores to land. Copies need none.

    ```mlir
    tile.write %port[%slot](%ds) : !tile.tile<64x64xbf16>
    tile.fence
    tile.publish %port[%slot] converged
    ```
  }];
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Tile_AwaitOp : Tile_PortOp<"await"> {
  let summary = "The next slot to read, once it is full";
  let description = [{
    In a lockstep ring, it completes all that this instance has published, to any ring, but for the
    newest `leaving`; a copied slot must be among those completed. Elsewhere `leaving` is 0.
    A slot that is `covered` was already so at the last barrier, and needs none of its own.
  }];
  let arguments = (ins Tile_Port:$port, DefaultValuedAttr<Tile_Count<0, 32>, "0">:$leaving,
                       UnitAttr:$covered);
  let results = (outs Tile_Slot:$slot);
  let assemblyFormat = "$port (`leaving` $leaving^)? (`covered` $covered^)? attr-dict";
  let hasVerifier = 1;
}

def Tile_ReleaseOp : Tile_PortOp<"release"> {
  let summary = "Gives a slot back; no matmul in flight may still read it";
  let description = [{
    One lane acts for each warp: the first, or with `elect` any, which takes no register.
  }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, UnitAttr:$elect);
  let assemblyFormat = "$port `[` $slot `]` (`elect` $elect^)? attr-dict";
  let hasVerifier = 1;
}

def Tile_PostOp : Tile_PortOp<"post"> {
  let summary = "Sends four integers along with an acquired slot";
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, Variadic<I32>:$message);
  let assemblyFormat = "$port `[` $slot `]` `(` $message `)` attr-dict";
  let hasVerifier = 1;
}

def Tile_FetchOp : Tile_PortOp<"fetch"> {
  let summary = "The integers that came with an awaited slot, as values uniform in a warp";
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot);
  let results = (outs I32:$first, I32:$second, I32:$third, I32:$fourth);
  let assemblyFormat = "$port `[` $slot `]` attr-dict";
  let hasVerifier = 1;
}

def Tile_PutOp : Tile_PortOp<"put"> {
  let summary = "Leaves a warpgroup's tiles in an acquired slot, for another warpgroup";
  let description = [{ Each thread's registers go to its twin, so the tiles keep their layout. }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, Variadic<Tile_Tile>:$tiles);
  let assemblyFormat = "$port `[` $slot `]` `(` $tiles `)` attr-dict `:` type($tiles)";
  let hasVerifier = 1;
}

def Tile_GetOp : Tile_PortOp<"get"> {
  let summary = "The tiles that were put in an awaited slot";
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot);
  let results = (outs Variadic<Tile_Tile>:$tiles);
  let assemblyFormat = "$port `[` $slot `]` attr-dict `:` type($tiles)";
  let hasVerifier = 1;
}

def Tile_WriteOp : Tile_PortOp<"write"> {
  let summary = "Fills an acquired slot with a warpgroup's 16-bit tiles, side by side, as one matrix";
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, Variadic<Tile_Tile>:$tiles);
  let assemblyFormat = "$port `[` $slot `]` `(` $tiles `)` attr-dict `:` type($tiles)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{ SharedType getMatrix(); }];
}

def Tile_WritePartOp : Tile_PortOp<"write_part"> {
  let summary = "Puts a warp's 16-bit tile into an acquired slot of a lockstep ring, as part of a matrix";
  let description = [{
    Each instance writes one part, at multiples of 16. Awaiting such a slot needs no copy to complete.

    ```mlir
    tile.write_part %ds to %port[%slot] at [%row, %column] of !tile.shared<128x64xbf16> : <32x32xbf16>
    ```
  }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, I32:$row, I32:$column, Tile_Tile:$value,
                       TypeAttrOf<Tile_Shared>:$matrix);
  let assemblyFormat = [{
    $value `to` $port `[` $slot `]` `at` ` ` `[` $row `,` $column `]` `of` $matrix attr-dict `:` type($value)
  }];
  let hasVerifier = 1;
}

def Tile_TabulateOp : Tile_OrderedOp<"tabulate", [Tile_UsesPort, SingleBlock]> {
  let summary = "Puts a row of numbers in an acquired slot, as its `index`-th";
  let description = [{
    The region gets each of the row's columns, counted from `first`. A slot's rows have one width, and are
    put in order. This is how a producer makes look-ups on behalf of its consumers. Instances in
    lockstep share the columns out.
  }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, I32:$first, Tile_Count<0, 63>:$index,
                       TypeAttrOf<Tile_Tile>:$row);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $port `[` $slot `]` `index` $index `from` $first `as` $row attr-dict-with-keyword
    custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Tile_RowOp : Tile_PortOp<"row"> {
  let summary = "The `index`-th row that was tabulated in an awaited slot";
  let description = [{ Or one of its halves, where `half` says which. }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot, Tile_Count<0, 63>:$index, Optional<I32>:$half);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$port `[` $slot `]` `index` $index (`half` $half^)? attr-dict `:` type($result)";
  let hasVerifier = 1;
}

def Tile_ViewOp : Tile_DeviceOp<"view", [Pure, Tile_UsesPort]> {
  let summary = "A slot's buffer as a matrix, valid until the slot is released";
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot);
  let results = (outs Tile_Shared:$result);
  let assemblyFormat = "$port `[` $slot `]` attr-dict `:` type($result)";
  let hasVerifier = 1;
}

// ---- Moving data -------------------------------------------------------------------------------

def Tile_CopyOp : Tile_PortOp<"copy"> {
  let summary = "Starts to fill an acquired slot with a matrix, as `tile.load` would read it";
  let description = [{
    The source is a tensor map (TMA) or, for a lockstep ring, a tensor (`cp.async`). A gathered
    tensor can be the source for any ring. Its tensor map may have fewer rows than the matrix, if
    each aligned run of that many rows lies together. All the warps of a role that isn't `solo`
    share the work.

    A gather of codes may go into a lockstep ring as `!tile.code`. With `once`, a gather's
    rows are the first to leave the L2 cache. For runs, `keeps` has a bit for each of a place's batch, head and
    row that is looked up for 32 runs at once, and kept for the copies that follow.

    ```mlir
    tile.copy %keys[%batch, %head, %row] to %port[%slot] as !tile.shared<128x128xbf16>
        : !tile.tensor_map
    ```
  }];
  let arguments = (ins Tile_Port:$port, Tile_Slot:$slot,
                       AnyTypeOf<[Tile_TensorMap, Attn_Tensor]>:$source, I32:$batch, I32:$head,
                       I32:$row, Variadic<I32>:$bounds, TypeAttrOf<Tile_Shared>:$matrix,
                       UnitAttr:$once, DefaultValuedAttr<Tile_Count<0, 7>, "0">:$keeps,
                       UnitAttr:$transposed);
  let assemblyFormat = [{
    $source `[` $batch `,` $head `,` $row `]` (`within` ` ` `[` $bounds^ `]`)?
    `to` $port `[` $slot `]` `as` $matrix (`once` $once^)? (`keeps` $keeps^)?
    (`transposed` $transposed^)? attr-dict `:` type($source)
  }];
  let extraClassDeclaration = [{
    /// Whether it copies gathered rows by TMA, a run at a time.
    bool copiesRuns() { return !getBounds().empty() && mlir::isa<TensorMapType>(getSource().getType()); }
  }];
  let hasVerifier = 1;
}

def Tile_PrefetchOp : Tile_OrderedOp<"prefetch"> {
  let summary = "Asks for rows to be brought into the L2 cache; it changes no result";
  let arguments = (ins Tile_TensorMap:$source, I32:$batch, I32:$head, I32:$row);
  let assemblyFormat = "$source `[` $batch `,` $head `,` $row `]` attr-dict";
  let hasVerifier = 1;
}

def Tile_PrefetchRowsOp : Tile_OrderedOp<"prefetch_rows"> {
  let summary = "Prepares for a `tile.copy` of these `count` gathered rows; it changes no result";
  let description = [{
    It starts the look-ups that find them and, if they are codes, their loads into registers.
  }];
  let arguments = (ins Attn_Tensor:$source, I32:$batch, I32:$head, I32:$row, I32:$begin, I32:$end,
                       Tile_Count<16, 256>:$count);
  let assemblyFormat = [{
    $source `[` $batch `,` $head `,` $row `]` `within` ` ` `[` $begin `,` $end `]` `count` $count
    attr-dict `:` type($source)
  }];
  let hasVerifier = 1;
}

def Tile_ReadOp : Tile_DeviceOp<"read", [MemoryEffects<[MemRead]>, InferTypeOpAdaptor]> {
  let summary = "Moves a matrix from shared memory to registers";
  let description = [{
    `strided` changes no value. It orders the columns as a matmul with transposed `!tile.code` takes them.
  }];
  let arguments = (ins Tile_Shared:$input, UnitAttr:$strided);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$input (`strided` $strided^)? attr-dict `:` type($input)";
}

def Tile_SplitFloatsOp : Tile_OrderedOp<"split_floats", [AllTypesMatch<["input", "result"]>]> {
  let summary = "Rewrites a whole `f32` view of a lockstep ring as the tensor cores take it";
  let description = [{
    All of the CTA's warps do that together, in place, and then wait for each other. Matmuls read
    `f32` only through its result, and nothing else reads its input.
  }];
  let arguments = (ins Tile_Shared:$input);
  let results = (outs Tile_Shared:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
  let hasVerifier = 1;
}

def Tile_UnstrideOp : Tile_DeviceOp<"unstride", [Pure, AllTypesMatch<["input", "result"]>]> {
  let summary = "Brings a sum of products with `!tile.code` values into the usual register layout";
  let description = [{ Until then its columns are strided, so only whole rows of it may be scaled. }];
  let arguments = (ins Tile_Tile:$input);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Tile_ScratchOp : Tile_OrderedOp<"scratch", [HasParent<"KernelOp">]> {
  let summary = "Shared memory for `tile.store_async` and `tile.promote`: `bytes` for each of `banks` instances";
  let arguments = (ins Tile_Count<1024, 1048576>:$bytes, Tile_Count<1, 8>:$banks,
                       OptionalAttr<Tile_Count<0, 1073741824>>:$offset);
  let results = (outs Tile_Scratch:$result);
  let assemblyFormat = "`bytes` $bytes `banks` $banks (`at` $offset^)? attr-dict";
  let hasVerifier = 1;
}

def Tile_StoreAsyncOp : Tile_OrderedOp<"store_async"> {
  let summary = "A `tile.store` by TMA, through this instance's bank of a scratch area";
  let description = [{
    It first waits until the previous such store has left shared memory. The tile's width is a
    multiple of 64, or reaches the tensor's last column.
  }];
  let arguments = (ins Tile_Tile:$value, Tile_TensorMap:$target, I32:$batch, I32:$head, I32:$row,
                       I32:$column, Tile_Scratch:$scratch, I32:$bank);
  let assemblyFormat = [{
    $value `,` $target `[` $batch `,` $head `,` $row `,` $column `]` `via` $scratch `[` $bank `]`
    attr-dict `:` type($value)
  }];
  let hasVerifier = 1;
}

def Tile_FinishStoresOp : Tile_OrderedOp<"finish_stores"> {
  let summary = "Waits for this instance's `tile.store_async` ops, as it must before it ends";
  let assemblyFormat = "attr-dict";
}

// ---- Asynchronous matmuls ----------------------------------------------------------------------

def Tile_MatmulAsyncOp : Tile_OrderedOp<"matmul_async"> {
  let summary = "Starts `a * b + addend` on the tensor cores (`wgmma`)";
  let description = [{
    An instance's matmuls complete in order, and read their operands until then. A pending `addend`
    continues that product along the contraction. `transpose_a` needs an `a` in shared memory.

    An addend of one row goes to every row. It is row 0 or 1 of a slot, straight from `tile.row`, and
    the tensor cores read it there. That takes 16 bytes for each column, and a ring whose rows are all
    used so. If either of a column's two numbers isn't finite, both count as NaN.

    ```mlir
    %s = tile.matmul_async %q, %k transpose_b : !tile.tile<64x64xf16>, <32x64xf16> -> <64x32xf32>
    ```
  }];
  let arguments = (ins Tile_Matrix:$a, Tile_Shared:$b, UnitAttr:$transposeB,
                       Optional<AnyTypeOf<[Tile_Tile, Tile_Pending]>>:$addend,
                       UnitAttr:$transposeA);
  let results = (outs Tile_Pending:$result);
  let assemblyFormat = [{
    $a `,` $b (`transpose_a` $transposeA^)? (`transpose_b` $transposeB^)?
    (`plus` $addend^ `:` type($addend))? attr-dict `:` type($a) `,` type($b) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Tile_WaitOp : Tile_OrderedOp<"wait", [InferTypeOpAdaptor]> {
  let summary = "Completes all of this instance's matmuls but the newest `leaving`";
  let description = [{ The operand's matmul must be among those completed. }];
  let arguments = (ins Tile_Pending:$input, Tile_Count<0, 7>:$leaving);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "$input `leaving` $leaving attr-dict `:` type($input)";
}

// ---- Ping-pong ---------------------------------------------------------------------------------

def Tile_PingPongOp : Tile_OrderedOp<"ping_pong", [HasParent<"RoleOp">]> {
  let summary = "Enters the ping-pong, in which a role's instances issue matmuls one after another";
  let description = [{ Instance 0 goes first. Every instance must wait equally often. }];
  let results = (outs Tile_PingPong:$result);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Tile_PingPongWaitOp : Tile_OrderedOp<"ping_pong_wait"> {
  let summary = "Waits for the signal of the instance before this one";
  let arguments = (ins Tile_PingPong:$pingPong);
  let assemblyFormat = "$pingPong attr-dict";
}

def Tile_PingPongSignalOp : Tile_OrderedOp<"ping_pong_signal"> {
  let summary = "Lets the next instance go on";
  let arguments = (ins Tile_PingPong:$pingPong);
  let assemblyFormat = "$pingPong attr-dict";
}
