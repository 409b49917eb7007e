"""The back end of `torch.compile(model, backend="attnc")`.

1. `regions` follows each product in Dynamo's graph to where its scores end, whatever the ops.
2. `extraction` makes a function of a region and of what surrounds it, and tries `fuse` on that. So
   the tracer and the rules of fusion alone say what is an attention.
3. `rewriting` puts a call in the place of each that fuses, and hands the graph on to Inductor.

Only `registration` and `report` are imported before the first compile: the rest needs Dynamo.
"""
