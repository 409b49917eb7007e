// What matmuls on 8-bit operands need.

def Tile_WidenOp : Tile_HostOp<"widen", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Fills a buffer with the result of an `attn.dequantize`";
  let arguments = (ins Attn_Tensor:$source, Attn_Tensor:$target);
  let assemblyFormat = "$source `to` $target attr-dict `:` type($source) `,` type($target)";
  let hasVerifier = 1;
}

def Tile_TransposeOp : Tile_HostOp<"transpose", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Transposes blocks of 8-bit values, since the tensor cores can't";
  let description = [{
    The target has a batch for each block of each of the source's, and is as wide as a block:

        target[b * blocks + n, h, c, r] = source[b, h, n * width + r, c]

    What lies past the source's last row is zeros. On a GPU, each 16 columns of the target lie in the
    order of a `tile.map`'s result, so only such a tile can be multiplied by them.

    ```mlir
    %transposed = tile.buffer times %blocks : [B, H, 64, 128] f8E4M3FN
    tile.transpose %v to %transposed : [B, H, N, 64] f8E4M3FN, [B, H, 64, 128] f8E4M3FN
    ```
  }];
  let arguments = (ins Attn_Tensor:$source, Attn_Tensor:$target);
  let assemblyFormat = "$source `to` $target attr-dict `:` type($source) `,` type($target)";
  let hasVerifier = 1;
}

def Tile_PromoteOp : Tile_OrderedOp<"promote"> {
  let summary = "Moves the bulk of an accumulator to the work item's outer accumulator";
  let description = [{
    Two-level accumulation. Tensor cores add 8-bit floats up in 14 bits, so their accumulator must stay small. The outer one is a
    matrix of `f16`, and what it can't hold stays in the result. It counts as zero unless `filled`.
    `worth`, `gain` and `newWorth` have one value for each row:

        x = worth * outer + input      outer = f16(gain * x)      result = x - newWorth * outer

    At stage 4 the outer accumulator lies in a bank of a scratch area, which `tile.store_async` may use once
    the item has added it.
  }];
  let arguments = (ins Tile_Tile:$input, Tile_Tile:$worth, Tile_Tile:$gain, Tile_Tile:$newWorth,
                       I1:$filled, Variadic<AnyTypeOf<[Tile_Scratch, I32]>>:$place);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

def Tile_AddOuterOp : Tile_OrderedOp<"add_outer"> {
  let summary = "`worth * outer + input`, after a `tile.promote`";
  let arguments = (ins Tile_Tile:$input, Tile_Tile:$worth,
                       Variadic<AnyTypeOf<[Tile_Scratch, I32]>>:$place);
  let results = (outs Tile_Tile:$result);
  let assemblyFormat = "operands attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}
