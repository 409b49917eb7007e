// Counts in a cleared buffer of i32, by which the CTAs of one launch tell each other of their work.

def Tile_SignalOp : Tile_OrderedOp<"signal"> {
  let summary = "Each warp of the instance adds 1 to a count";
  let description = [{
    If it `releases`, whoever reads the new count sees all that the warp has written before.

    ```mlir
    tile.signal %counts[%unit] releases : [1] i32
    ```
  }];
  let arguments = (ins Attn_Tensor:$counts, I32:$index, UnitAttr:$releases);
  let assemblyFormat = "$counts `[` $index `]` (`releases` $releases^)? attr-dict `:` type($counts)";
  let hasVerifier = 1;
}

def Tile_CountOp : Tile_OrderedOp<"count"> {
  let summary = "A count as it stands";
  let description = [{
    Each warp reads it at its own time, so a branch on it must not synchronize.
  }];
  let arguments = (ins Attn_Tensor:$counts, I32:$index);
  let results = (outs I32:$result);
  let assemblyFormat = "$counts `[` $index `]` attr-dict `:` type($counts)";
  let hasVerifier = 1;
}

def Tile_AwaitCountOp : Tile_OrderedOp<"await_count"> {
  let summary = "Waits until a count has reached `least`, and then gives `passed`";
  let description = [{
    Only CTAs that are running may be waited for. A look-up can move anywhere, so one that needs the wait
    takes an index from the result.

    ```mlir
    %own = tile.await_count %counts[%unit] reaching %tiles for %batch : [1] i32
    ```
  }];
  let arguments = (ins Attn_Tensor:$counts, I32:$index, I32:$least, I32:$passed);
  let results = (outs I32:$result);
  let assemblyFormat = [{
    $counts `[` $index `]` `reaching` $least `for` $passed attr-dict `:` type($counts)
  }];
  let hasVerifier = 1;
}
