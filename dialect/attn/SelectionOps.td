// Choosing each query's best keys, as the indexer of a sparse attention does.

def Attn_SumHeadsOp : Attn_TensorOp<"sum_heads"> {
  let summary = "Adds up each group of heads, in `f32`";
  let description = [{
    `result[b, h]` is the sum of `input[b, h * count + n]` for `n` below `count`. Scores that are added up
    so must share their keys, and can only go on to an `attn.top_k`.

    ```mlir
    %total = attn.sum_heads %terms by 64 : [B, 64, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64Attr:$count);
  let assemblyFormat = "$input `by` $count attr-dict `:` type($input)";
}

def Attn_TopKOp : Attn_TensorOp<"top_k"> {
  let summary = "The `count` largest scores of each row, and their keys";
  let description = [{
    NaN is the largest, and of equal scores the first key wins, so exactly `count` keys are chosen. Hidden keys
    fill a row that sees too few. The results are in the order of the keys, or with `sorted` from the largest
    score down. Where there are fewer than `count` keys, the rest are minus infinity and -1.

    The values are `f32` and the indices `i32`. They can only be returned, as they are or through `attn.map` and
    `attn.cast`, and they have no gradient.

    ```mlir
    %values, %indices = attn.top_k %s count 2048 : [B, 1, M, N] f32
    ```
  }];
  let arguments = (ins Attn_Tensor:$input, I64Attr:$count, UnitAttr:$sorted);
  let results = (outs Attn_Tensor:$values, Attn_Tensor:$indices);
  let assemblyFormat = "$input `count` $count (`sorted` $sorted^)? attr-dict `:` type($input)";
}

def Attn_SelectionOp : Attn_Op<"selection", [Pure, HasParent<"GraphOp">]> {
  let summary = "One fused pass that chooses each query's best keys (internal)";
  let description = [{
    Each head `g` of the results stands for a group of the heads `h` of `query`, which share a head of `key`.
    Where `mask(b, g, i, j)` holds, key `j` has

        score(sum_h term(query[h, i] . key[j], b, h, i, j), b, g, i, j)

    and elsewhere minus infinity. As many keys as a result has columns are chosen, as by `attn.top_k`. Each result has a
    region, which gets the `c`-th chosen key's score and index, and `(b, g, i, c)`.

    With a `rank`, there are no such regions. The one result then has each query's `rank`-th largest score, as an `f32`
    of rank 3. NaN is the largest here too.
  }];
  let arguments = (ins Attn_Tensor:$query, Attn_Tensor:$key, Optional<I32>:$rank, UnitAttr:$sorted,
                       OptionalAttr<AnyAttr>:$schedule);
  let results = (outs Variadic<Attn_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$term, SizedRegion<1>:$score, SizedRegion<1>:$mask,
                        VariadicRegion<SizedRegion<1>>:$epilogues);
  let assemblyFormat = [{
    (`sorted` $sorted^)? $query `,` $key (`rank` $rank^)? attr-dict
    `:` type($query) `,` type($key) `->` custom<TensorTypes>(type($outputs))
    (`\n` `schedule` $schedule^)?
    `\n` `term` custom<Body>($term) `score` custom<Body>($score) `mask` custom<Body>($mask)
    (`epilogues` custom<Bodies>($epilogues)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// That of the first result. The others differ only in their elements.
    TensorType getResultType() { return ::llvm::cast<TensorType>(getResult(0).getType()); }
    int64_t getSummedHeads() {
      return getQuery().getType().getDim(kHead).factor / getResultType().getDim(kHead).factor;
    }
  }];
}
