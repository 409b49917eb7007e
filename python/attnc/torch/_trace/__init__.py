"""Turns plain PyTorch into a stage 1 graph.

1. `capture` copies the function, with stand-ins for the tensors, numbers and objects that it can
   reach, and notes the `steps` to each.
2. `dispatch` runs the copy. Each op in `ops` gives a `Value`: a formula for the element at an
   index, so that a change of layout is only arithmetic on indices.
3. `uses` judges each index into a table, and `faults` makes NaN of those that only the device sees.
4. `roles` finds which of a result's indices are batch, head, query and column.
5. `lowering` cuts the formula at its matmuls and reductions, and writes the graph.
6. `cache` keeps the `program` for as long as all that the trace relied on still holds. A saved
   graph keeps those assumptions as its `conditions`.

Between 2 and 4, `detaching` stops gradients, and `side_products` and `maxima` leave to PyTorch what
must come before or after a kernel.

The formulas are `attnc._ir`'s, as are `uses`, `faults` and `conditions`.
"""
