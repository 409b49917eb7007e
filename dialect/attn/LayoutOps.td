// Cache layouts and number formats. Attention reads and writes through them, so they copy nothing.

def Attn_PlaceOp : Attn_Op<"place", [Pure, Terminator, ParentOneOf<["GatherOp", "ScatterOp"]>]> {
  let summary = "Says where a row lies, by the first three indices of another tensor";
  let description = [{
    Only an `attn.scatter` takes a length, which may depend on the batch alone.
  }];
  let arguments = (ins I32:$batch, I32:$head, I32:$row, Optional<I32>:$length);
  let assemblyFormat = "$batch `,` $head `,` $row (`of` $length^)? attr-dict";
}

def Attn_GatherOp : Attn_Op<"gather", [Pure, SingleBlock, HasParent<"GraphOp">]> {
  let summary = "Rows of a tensor in another arrangement: pages, packed sequences, a list of tokens";
  let description = [{
    The region gets a batch, a head and a row of the result, and gives that row's place in the
    source. A place outside the source gives zeros. Both tensors have rank 3, or both rank 4.

    Gathered keys and values that lie outside the bounds of a mask, such as `j < length[b]` or a
    window, are never read. They may hold NaN, or be in a page that was freed.

    `chosen` marks rows that each batch or head picks from a source that they share, as sparse attention
    does. Gradients pass through such a gather, and are added up in the source's rows. Its blocks are
    all visited, up to the last that the mask may show.

    ```mlir
    %keys = attn.gather %pool : [P, H, 16, 128] bf16 -> [B, H, 16*W, 128] bf16 {
    ^bb0(%b: i32, %h: i32, %j: i32):
      %size = arith.constant 16 : i32
      %entry = arith.floordivsi %j, %size : i32
      %page = attn.lookup %pages[%b, %entry] : [B, W] i32
      %row = attn.remainder %j, %size : i32
      attn.place %page, %h, %row
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$source, UnitAttr:$chosen);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $source (`chosen` $chosen^)? attr-dict `:` type($source) `->` type($result) custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Attn_ScatterOp : Attn_Op<"scatter", [
    SingleBlock, HasParent<"GraphOp">, DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Puts rows in their places: in a new tensor, or in a cache";
  let description = [{
    The region gets a batch, a head and a row of the input, and gives that row's place in the
    result. A row whose place is outside the result is dropped. So are the rows from the length on,
    if there is one, and those are not computed; the lengths must add up to no more than the input
    has rows in one batch and head. Of rows that share a place, any may land there.

    Elements are rounded to the result's type, to nearest even. An 8-bit type saturates, and an
    integer takes NaN as 0.

    Rows of a new tensor that nothing lands in hold garbage, or `zeros`. With `into`, the result is that
    input of the graph, **updated in the caller's memory**; the input can have no other use.

    ```mlir
    %packed = attn.scatter %out : [B, H, T, 128] bf16 -> [1, H, T, 128] bf16 {
    ^bb0(%b: i32, %h: i32, %i: i32):
      %zero = arith.constant 0 : i32
      %start = attn.lookup %starts[%b] : [B] i32
      %count = attn.lookup %counts[%b] : [B] i32
      %token = arith.addi %start, %i : i32
      attn.place %zero, %h, %token of %count
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, Optional<Attn_Tensor>:$target, UnitAttr:$zeros);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = [{
    $input (`into` $target^)? (`zeros` $zeros^)? attr-dict `:` type($input) `->` type($result)
    `` custom<SameType>(ref($target), type($target), ref(type($result))) custom<Body>($bodyRegion)
  }];
  let hasVerifier = 1;
}

def Attn_DequantizeOp : Attn_TensorOp<"dequantize", [AttrSizedOperandSegments]> {
  let summary = "Reads a tensor of 8 bits or fewer as f16 or bf16";
  let description = [{
    Codes have rank 4, and are `f8E4M3FN`, `f8E5M2` or `i8`. Or they are signed integers of 4 or 6
    `bits`, packed into `ui8`: code `c` of a row begins at bit `c * bits`, lowest bits first. A row
    has a multiple of 16 codes.

    `scales` are floats with the codes' first three sizes. Their last axis cuts each row into equal
    groups of a multiple of 16 codes. An element is `code * scale`, rounded. For a scale by tensor
    or head, multiply the result in an `attn.map`: that factor moves out of the matmul. Scales of `ui8`
    are e8m0: each stands for 2 to the power of itself less 127.

    After `then`, a `tail` of the result's type gives each row's last columns as they are, as in DeepSeek's
    caches. It needs scales, and it and the codes are each a multiple of 64 columns wide.

    The result can only be gathered, repeated, sliced from its first column, and multiplied by a
    matrix. This op and `attn.scatter` are the only ones that take 8-bit tensors.

    Where both queries and keys are `i8` codes, or on Hopper both `f8E4M3FN`, with no `scales` and no
    gather, the tensor cores multiply the codes themselves. If the values of a plain softmax are such
    `f8E4M3FN` too, and at most 256 wide, its weights are rounded to that type. Then all three may be
    gathered, unless so few queries share their keys that memory sets the speed.

    ```mlir
    %keys = attn.dequantize %codes, %scales bits 4 : [P, H, 16, 64] ui8, [P, H, 16, 4] f16 to bf16
    ```
  }];
  let arguments = (ins Attn_Tensor:$codes, Optional<Attn_Tensor>:$scales, Optional<Attn_Tensor>:$tail,
                       OptionalAttr<I64Attr>:$bits, TypeAttr:$to);
  let assemblyFormat = [{
    $codes (`,` $scales^)? (`bits` $bits^)? (`then` $tail^)? attr-dict
    `:` type($codes) `` custom<OptionalTensor>(type($scales)) `` custom<OptionalTensor>(type($tail))
    `to` $to
  }];
}
