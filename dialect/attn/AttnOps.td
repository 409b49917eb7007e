include "dialect/attn/Attn.td"

class Attn_Op<string mnemonic, list<Trait> traits = []> : Op<Attn_Dialect, mnemonic, traits>;

// A pure op of the graph, whose result type follows from its operands.
class Attn_TensorOp<string mnemonic, list<Trait> traits = []>
    : Attn_Op<mnemonic, !listconcat([Pure, InferTypeOpAdaptor, HasParent<"GraphOp">], traits)> {
  let results = (outs Attn_Tensor:$result);
}

def Attn_GraphOp : Attn_Op<"graph", [
    IsolatedFromAbove, SingleBlock,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "A function of tensors and scalars";
  let description = [{
    Inputs are tensors, and `f32` or `i32` scalars. A scalar may have a `default`, and may be
    promised `positive`, which a launch checks. The names after the arrow name the outputs.

    Hints give the symbols' likely values. They steer the choice of blocks, and never limit what
    the kernel accepts.

    ```mlir
    attn.graph @plain(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16)
        -> (out) hints {M = 4096, N = 4096} {
      %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
      %p = attn.softmax %s : [B, H, M, N] f32
      %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
      attn.return %o : [B, H, M, 64] f32
    }
    ```
  }];
  let arguments = (ins StrAttr:$name, StrArrayAttr:$inputNames, DictArrayAttr:$inputTraits,
                       StrArrayAttr:$outputNames, DictionaryAttr:$hints);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The symbols in the inputs' types, in order of first appearance.
    ::llvm::SmallVector<::mlir::StringAttr> getSymbols();
    std::optional<int64_t> getHint(::mlir::StringAttr symbol);
    std::optional<double> getDefault(unsigned input);
    bool isPositive(unsigned input);
  }];
}

def Attn_ReturnOp : Attn_Op<"return", [Pure, Terminator, HasParent<"GraphOp">]> {
  let summary = "Gives the graph's outputs";
  let arguments = (ins Variadic<Attn_Tensor>:$outputs);
  let assemblyFormat = "$outputs attr-dict `:` custom<TensorTypes>(type($outputs))";
}

def Attn_YieldOp : Attn_Op<"yield", [
    Pure, Terminator, ParentOneOf<["MapOp", "MaskOp", "AttentionOp"]>]> {
  let summary = "Gives a region's value for one element";
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Attn_DimOp : Attn_Op<"dim", [Pure]> {
  let summary = "The value of a symbol";
  let description = [{
    ```mlir
    %keys = attn.dim "N"
    ```
  }];
  let arguments = (ins StrAttr:$symbol);
  let results = (outs I32:$result);
  let assemblyFormat = "$symbol attr-dict";
  let hasVerifier = 1;
}

def Attn_IndexOp : Attn_Op<"index", [NoMemoryEffect, HasParent<"MapOp">]> {
  let summary = "The position, along one axis, of the element that an `attn.map` is computing";
  let description = [{
    ```mlir
    %key = attn.index 3
    ```
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$axis);
  let results = (outs I32:$result);
  let assemblyFormat = "$axis attr-dict";
  let hasVerifier = 1;
}

def Attn_RepeatHeadsOp : Attn_TensorOp<"repeat_heads"> {
  let summary = "Shares each head among a group";
  let description = [{
    `result[b, h] = input[b, h / count]`. Nothing is copied.

    ```mlir
    %keys = attn.repeat_heads %k by 4 : [B, H, N, 128] bf16
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64Attr:$count);
  let assemblyFormat = "$input `by` $count attr-dict `:` type($input)";
  let hasFolder = 1;
}

def Attn_MatmulOp : Attn_TensorOp<"matmul"> {
  let summary = "A matrix product for each batch and head, in `f32`";
  let description = [{
    ```mlir
    %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
    ```
  }];
  let arguments = (ins Attn_Tensor:$a, Attn_Tensor:$b, UnitAttr:$transposeB);
  let assemblyFormat = [{
    $a `,` $b (`transpose_b` $transposeB^)? attr-dict `:` type($a) `,` type($b)
  }];
}

def Attn_MapOp : Attn_Op<"map", [Pure, SingleBlock, HasParent<"GraphOp">]> {
  let summary = "Any pointwise function";
  let description = [{
    The region gets one element of each input. Inputs have one rank, and a size of 1 broadcasts.

    ```mlir
    %capped = attn.map %s : [B, H, M, N] f32 -> f32 {
    ^bb0(%x: f32):
      %y = math.tanh %x : f32
      attn.yield %y : f32
    }
    ```
  }];
  let arguments = (ins Variadic<Attn_Tensor>:$inputs);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

def Attn_MaskOp : Attn_Op<"mask", [
    Pure, SingleBlock, HasParent<"GraphOp">, AllTypesMatch<["input", "result"]>]> {
  let summary = "Hides scores, which become minus infinity";
  let description = [{
    The region gets the batch, head, query and key index, and says whether the score is visible.

    ```mlir
    %causal = attn.mask %s : [B, H, M, N] f32 {
    ^bb0(%b: i32, %h: i32, %i: i32, %j: i32):
      %visible = arith.cmpi sle, %j, %i : i32
      attn.yield %visible : i1
    }
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let results = (outs Attn_Tensor:$result);
  let regions = (region SizedRegion<1>:$bodyRegion);
  let assemblyFormat = "$input attr-dict `:` type($input) $bodyRegion";
  let hasVerifier = 1;
}

def Attn_SoftmaxOp : Attn_TensorOp<"softmax"> {
  let summary = "Softmax along the last axis";
  let description = [{
    A row of nothing but minus infinity gives zeros.

    ```mlir
    %p = attn.softmax %s : [B, H, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Attn_LogSumExpOp : Attn_TensorOp<"logsumexp"> {
  let summary = "The natural log of the sum of exponentials along the last axis, which it drops";
  let description = [{
    A row with no visible score gives minus infinity.

    ```mlir
    %lse = attn.logsumexp %s : [B, H, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Attn_CastOp : Attn_TensorOp<"cast"> {
  let summary = "Rounds to another float type, to nearest even";
  let description = [{
    ```mlir
    %out = attn.cast %o : [B, H, M, 64] f32 to f16
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, TypeAttr:$to);
  let assemblyFormat = "$input attr-dict `:` type($input) `to` $to";
  let hasFolder = 1;
}

def Attn_AttentionOp : Attn_Op<"attention", [Pure, HasParent<"GraphOp">]> {
  let summary = "One fused attention (internal)";
  let description = [{
    For each batch `b`, head `h` and query `i`:

        s[j]   = mask(b, h, i, j) ? score(query[i] . key[j], b, h, i, j) : -inf
        out[c] = epilogue(sum_j softmax(s)[j] * value[j, c], b, h, i, c)
        lse    = logsumexp(s)

    `key` and `value` may each have fewer heads than `query`, which then share them in groups. The
    epilogue yields `f32`, which is rounded to the type of `out`. `lse` is optional.
  }];
  let arguments = (ins Attn_Tensor:$query, Attn_Tensor:$key, Attn_Tensor:$value,
                       OptionalAttr<AnyAttr>:$schedule);
  let results = (outs Attn_Tensor:$out, Optional<Attn_Tensor>:$lse);
  let regions = (region SizedRegion<1>:$score, SizedRegion<1>:$mask, SizedRegion<1>:$epilogue);
  let assemblyFormat = [{
    $query `,` $key `,` $value attr-dict `:` type($query) `,` type($key) `,` type($value)
    `->` type($out) custom<SecondResult>(type($lse)) (`\n` `schedule` $schedule^)?
    `\n` `score` $score `mask` $mask `epilogue` $epilogue
  }];
  let hasVerifier = 1;
}
