// A graph's signature, and what it asks of its inputs.

def Attn_GraphOp : Attn_Op<"graph", [
    IsolatedFromAbove, SingleBlock,
    DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let summary = "A function of tensors and scalars";
  let description = [{
    Inputs are tensors, and `f32` or `i32` scalars. A scalar may have a `default`, and may be
    promised `positive`, which a launch checks. The names after the arrow name the outputs.

    Hints give the symbols' likely values. They steer the choice of blocks, and never limit what
    the kernel accepts.

    With `batch_invariant` after the hints, a batch's result has the same bits whatever other
    batches run with it. The schedule then ignores how many there are, and how many keys.

    With `deterministic` after that, a backward pass adds in a fixed order, so its results repeat bit
    for bit. A forward pass always does.

    With `products f32` after that, the operands of every matmul stay `f32`, and with `products tf32`
    they are rounded to TF32. Otherwise they are rounded to the 16-bit type that they come from, and a
    graph with a product that comes from none has `products f32`.

    `requires` comes last, and lists comparisons of symbols and scalars. A launch that breaks one is
    refused. They are computed in doubles, with Python's `+ - * / // %`, `min`, `max`, `abs` and
    `pow`.

    ```mlir
    attn.graph @plain(%q: [B, H, M, 64] f16, %k: [B, H, N, 64] f16, %v: [B, H, N, 64] f16)
        -> (out) hints {M = 4096, N = 4096} requires ["N >= M", "N % 64 == 0"] {
      %s = attn.matmul %q, %k transpose_b : [B, H, M, 64] f16, [B, H, N, 64] f16
      %p = attn.softmax %s : [B, H, M, N] f32
      %o = attn.matmul %p, %v : [B, H, M, N] f32, [B, H, N, 64] f16
      attn.return %o : [B, H, M, 64] f32
    }
    ```
  }];
  let arguments = (ins StrAttr:$name, StrArrayAttr:$inputNames, DictArrayAttr:$inputTraits,
                       StrArrayAttr:$outputNames, DictionaryAttr:$hints,
                       UnitAttr:$batchInvariant, UnitAttr:$deterministic,
                       OptionalAttr<TypeAttr>:$products,
                       OptionalAttr<StrArrayAttr>:$conditions);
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
  let summary = "Gives the graph's outputs. One that updates an input needs none";
  let arguments = (ins Variadic<Attn_Tensor>:$outputs);
  let assemblyFormat = "($outputs^ `:` custom<TensorTypes>(type($outputs)))? attr-dict";
}
