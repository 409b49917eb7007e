include "dialect/attn/Attn.td"
include "mlir/IR/EnumAttr.td"

class Attn_Op<string mnemonic, list<Trait> traits = []> : Op<Attn_Dialect, mnemonic, traits>;

// A pure op of the graph, whose result type follows from its operands.
class Attn_TensorOp<string mnemonic, list<Trait> traits = []>
    : Attn_Op<mnemonic, !listconcat([Pure, InferTypeOpAdaptor, HasParent<"GraphOp">], traits)> {
  let results = (outs Attn_Tensor:$result);
}

include "dialect/attn/GraphOp.td"

def Attn_YieldOp : Attn_Op<"yield", [
    Pure, Terminator,
    ParentOneOf<["MapOp", "MaskOp", "AttentionOp", "RowsOp", "ScatterAddOp", "SelectionOp"]>]> {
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

def Attn_Integer : AnyTypeOf<[I32, I64]>;

def Attn_LookupOp : Attn_Op<"lookup", [Pure, InferTypeOpAdaptor]> {
  let summary = "One element of a tensor, inside a region";
  let description = [{
    An index out of range is clamped into it, and an empty tensor gives zero; `attn.nan_if` can make
    such an index show. 16-bit floats arrive as `f32`.

    ```mlir
    %bias = attn.lookup %table[%h, %offset] : [H, 257] f32
    ```

    The compiler may add `run N`: kernels then read aligned runs of `N` elements of the last axis.
  }];
  let arguments = (ins Attn_Tensor:$table, Variadic<I32>:$indices,
                       DefaultValuedAttr<I64Attr, "1">:$run);
  let results = (outs AnyType:$result);
  let assemblyFormat = "$table `[` $indices `]` (`run` $run^)? attr-dict `:` type($table)";
  let hasVerifier = 1;
}

def Attn_RemainderOp : Attn_Op<"remainder", [Pure, SameOperandsAndResultType]> {
  let summary = "The remainder of `arith.floordivsi`, which has the divisor's sign, as in Python";
  let description = [{
    ```mlir
    %column = attn.remainder %i, %width : i32
    ```
  }];
  let arguments = (ins Attn_Integer:$lhs, Attn_Integer:$rhs);
  let results = (outs Attn_Integer:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($result)";
}

def Attn_RandomOp : Attn_Op<"random", [Pure]> {
  let summary = "A pseudo-random number from 0 to 2^31 - 1, which follows from a key and a counter";
  let description = [{
    A result can be the next key, so a chain of these turns a seed and a score's indices into that
    score's number for dropout. Nothing is stored: the backward pass finds the same numbers again.

    ```mlir
    %row = attn.random %seed, %i
    %number = attn.random %row, %j
    ```
  }];
  let arguments = (ins I32:$key, I32:$counter);
  let results = (outs I32:$result);
  let assemblyFormat = "$key `,` $counter attr-dict";
}

def Attn_NanIfOp : Attn_Op<"nan_if", [Pure]> {
  let summary = "NaN where a condition holds, and else its input; so is its derivative";
  let description = [{
    It reports bad input that only the device can see, such as an index beyond its table. The
    condition should be rare: a tile in which it can't hold doesn't test it. In a softmax's scores,
    don't compare the result or take a `maxnumf` of it, since the gradient leaves the test to the LSE.

    ```mlir
    %beyond = arith.cmpi uge, %offset, %size : i32
    %checked = attn.nan_if %beyond, %bias
    ```
  }];
  let arguments = (ins I1:$condition, F32:$input);
  let results = (outs F32:$result);
  let assemblyFormat = "$condition `,` $input attr-dict";
  let hasFolder = 1;
}

def Attn_DetachOp : Attn_Op<"detach", [Pure]> {
  let summary = "Its input, with no derivative";
  let description = [{
    ```mlir
    %frozen = attn.detach %entry
    ```
  }];
  let arguments = (ins F32:$input);
  let results = (outs F32:$result);
  let assemblyFormat = "$input attr-dict";
}

class Attn_RoundOp<string type> : Attn_Op<"round_" # type, [Pure]> {
  let summary = "The nearest " # type # ", as an f32. Its derivative is 1";
  let description = [{
    ```mlir
    %rounded = attn.round_}] # type # [{ %s
    ```
  }];
  let arguments = (ins F32:$input);
  let results = (outs F32:$result);
  let assemblyFormat = "$input attr-dict";
  let hasFolder = 1;
}
def Attn_RoundF16Op : Attn_RoundOp<"f16">;
def Attn_RoundBf16Op : Attn_RoundOp<"bf16">;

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
    After the arrow stands the result's element type, or its whole type: then the inputs broadcast
    to it, and there need be none.

    ```mlir
    %capped = attn.map %s : [B, H, M, N] f32 -> f32 {
    ^bb0(%x: f32):
      %y = math.tanh %x : f32
      attn.yield %y : f32
    }
    %keys = attn.map -> [1, 1, 1, N] i32 {
      %j = attn.index 3
      attn.yield %j : i32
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
  let assemblyFormat = "$input attr-dict `:` type($input) custom<Body>($bodyRegion)";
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
  let summary = "The natural log of the sum of exponentials along the last axis";
  let description = [{
    The axis goes, or with `keepdim` keeps a size of 1. A row with no visible score gives minus
    infinity.

    ```mlir
    %lse = attn.logsumexp %s : [B, H, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, UnitAttr:$keepDim);
  let assemblyFormat = "$input (`keepdim` $keepDim^)? attr-dict `:` type($input)";
}

// Gives f32, with a size of 1 for the last axis.
class Attn_ReductionOp<string mnemonic> : Attn_TensorOp<mnemonic> {
  let arguments = (ins Attn_Tensor:$input);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Attn_SumOp : Attn_ReductionOp<"sum"> {
  let summary = "The sum along the last axis, which keeps a size of 1";
  let description = [{
    ```mlir
    %total = attn.sum %e : [B, H, M, N] f32
    ```
  }];
}

def Attn_MaxOp : Attn_ReductionOp<"max"> {
  let summary = "The largest value along the last axis, which keeps a size of 1";
  let description = [{
    NaN is ignored, but with `propagate_nan` a row that holds one gives NaN. An empty row gives minus
    infinity.

    ```mlir
    %largest = attn.max %s : [B, H, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, UnitAttr:$propagateNan);
  let assemblyFormat = "$input (`propagate_nan` $propagateNan^)? attr-dict `:` type($input)";
}

def Attn_KthLargestOp : Attn_ReductionOp<"kth_largest"> {
  let summary = "The `k`-th largest score of each row, counting from 1; the last axis keeps a size of 1";
  let description = [{
    Minus infinity where a row has fewer than `k` scores. A `k` below 1 counts as 1.

    ```mlir
    %threshold = attn.kth_largest %s, %k : [B, H, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I32:$k);
  let assemblyFormat = "$input `,` $k attr-dict `:` type($input)";
}

def Attn_SliceOp : Attn_TensorOp<"slice"> {
  let summary = "Evenly spaced columns of a tensor whose last axis has a fixed size";
  let description = [{
    `result[..., c] = input[..., from + c * step]`

    ```mlir
    %odd = attn.slice %x from 1 count 64 step 2 : [B, H, M, 128] bf16
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64Attr:$from, I64Attr:$count,
                       DefaultValuedAttr<I64Attr, "1">:$step);
  let assemblyFormat = [{
    $input `from` $from `count` $count (`step` $step^)? attr-dict `:` type($input)
  }];
}

def Attn_ConcatOp : Attn_TensorOp<"concat"> {
  let summary = "Joins tensors along their last axis, which has a fixed size";
  let description = [{
    With `interleaved`, the inputs have one width, and give a column each in turn.

    ```mlir
    %rotated = attn.concat %high, %low : [B, H, M, 64] bf16, [B, H, M, 64] bf16
    ```
  }];
  let arguments = (ins Variadic<Attn_Tensor>:$inputs, UnitAttr:$interleaved);
  let assemblyFormat = [{
    $inputs (`interleaved` $interleaved^)? attr-dict `:` custom<TensorTypes>(type($inputs))
  }];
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

include "dialect/attn/LayoutOps.td"
include "dialect/attn/SelectionOps.td"

def Attn_ReductionAttr : I32EnumAttr<"Reduction", "what is reduced along the keys", [
    I32EnumAttrCase<"Softmax", 0, "softmax">, I32EnumAttrCase<"Sum", 1, "sum">,
    I32EnumAttrCase<"Max", 2, "max">]> {
  let cppNamespace = "::attnc::attn";
}

def Attn_AttentionOp : Attn_Op<"attention", [
    Pure, HasParent<"GraphOp">, AttrSizedOperandSegments]> {
  let summary = "One fused pass over the scores (internal)";
  let description = [{
    For each batch `b`, head `h` and query `i`, over the keys `j` for which `mask(b, h, i, j)`
    holds, with `s[j] = query[i] . key[j]` and `x[j] = score(s[j], b, h, i, j)`:

    | reduction | statistic | `p[j]` |
    | --- | --- | --- |
    | `softmax` | `logsumexp(x)` | `softmax(x)[j] * weight(s[j], b, h, i, j)` |
    | `sum` | `sum(x)` | `x[j]` |
    | `max` | `max(x)`, or NaN if any is | takes no `value` |

    With a `value`, the first result is `epilogue(sum_j p[j] * value[j, c], statistic, b, h, i, c)`,
    rounded to its type. The statistic, in `f32` with rank 3, is the last result; with a `value` it
    may be left out. `key` and `value` may each have fewer heads than `query`, which then share them
    in groups. `weight` yields 1 where it isn't used. Where `value` is `key` itself, the output may
    be narrower, and takes the leading columns. Operands may be 8-bit codes; `p` is rounded to the
    type of `value`.

    A `softmax` may have a `check(b, h, i, j)`, which uses only `b` and `j`. Where that is false,
    `x[j]` is NaN unless it is minus infinity.

    A `sum` that is marked `gradient` belongs to a backward pass. It gives one result, and can do more:

    - It may have a `dp`: second queries and keys, of another width. Its `score` then takes
      `t[j] = dp[0][i] . dp[1][j]` after `s[j]`, and any `value` is `key`.
    - `key` and `value` may have more heads than `query`. The sum then runs over each group of them
      too. `score` gets their `h`, and `mask` can't use it.
    - With no `value`, its result may be all the `p[j]`, for an `attn.scatter_add`.
  }];
  let arguments = (ins Attn_ReductionAttr:$reduction, Attn_Tensor:$query, Attn_Tensor:$key,
                       Variadic<Attn_Tensor>:$dp, Optional<Attn_Tensor>:$value,
                       OptionalAttr<AnyAttr>:$schedule, UnitAttr:$gradient);
  let results = (outs Variadic<Attn_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$score, SizedRegion<1>:$mask, SizedRegion<1>:$weight,
                        SizedRegion<1>:$epilogue, MaxSizedRegion<1>:$check);
  let assemblyFormat = [{
    $reduction (`gradient` $gradient^)?
    $query `,` $key (`,` $value^)? attr-dict
    `:` type($query) `,` type($key) `` custom<OptionalTensor>(type($value))
    `->` custom<TensorTypes>(type($outputs))
    (`\n` `dp` $dp^ `:` custom<TensorTypes>(type($dp)))? (`\n` `schedule` $schedule^)?
    `\n` `score` custom<Body>($score) `mask` custom<Body>($mask)
    `weight` custom<Body>($weight) `epilogue` custom<Body>($epilogue)
    (`check` custom<Body>($check)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Each is null where the op lacks it.
    ::mlir::Value getOut() { return getValue() ? getOutputs().front() : ::mlir::Value(); }
    ::mlir::Value getStatistic() {
      const ::mlir::Value last = getOutputs().back();
      return ::llvm::cast<TensorType>(last.getType()).getRank() == 3 ? last : ::mlir::Value();
    }
    /// The heads of `key` that each head of `query` sums over.
    int64_t getSummedHeads() {
      return std::max<int64_t>(1, getKey().getType().getDim(kHead).factor /
                                      getQuery().getType().getDim(kHead).factor);
    }
  }];
}

def Attn_RowsOp : Attn_Op<"rows", [Pure, HasParent<"GraphOp">]> {
  let summary = "Fused work on each row of a tensor, apart from any attention (internal)";
  let description = [{
    Each region takes `(b, h, i, c)` and the `f32` results of the regions before it, and reads
    tensors by `attn.lookup`. All but the last are reductions over `c`: region `n` covers
    `|extents[n]|` columns, and gives their sum if `extents[n]` is positive, else their maximum. The
    last gives the result's element, which is rounded to its type. A result of rank 3 has `c = 0`.
  }];
  let arguments = (ins DenseI64ArrayAttr:$extents);
  let results = (outs Attn_Tensor:$result);
  let regions = (region VariadicRegion<SizedRegion<1>>:$bodies);
  let assemblyFormat = "$extents attr-dict `:` type($result) custom<Bodies>($bodies)";
  let hasVerifier = 1;
}

def Attn_ScatterAddOp : Attn_Op<"scatter_add", [Pure, HasParent<"GraphOp">]> {
  let summary = "Adds up terms by their places in a table: the gradient of look-ups (internal)";
  let description = [{
    Each operand is all that an `attn.rows` or a gradient's `attn.attention` gives, and is never stored. Its region
    takes `(b, h, i, c)`, and says as an `i64` to which element of the result that term goes, counting
    in row-major order. A term for no element is dropped. The columns of an attention with values go to
    a whole row of the result, in order.
  }];
  let arguments = (ins Variadic<Attn_Tensor>:$terms);
  let results = (outs Attn_Tensor:$result);
  let regions = (region VariadicRegion<SizedRegion<1>>:$places);
  let assemblyFormat = [{
    $terms attr-dict `:` custom<TensorTypes>(type($terms)) `->` type($result) custom<Bodies>($places)
  }];
  let hasVerifier = 1;
}
