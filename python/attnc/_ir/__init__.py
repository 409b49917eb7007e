"""Formulas for the elements of tensors, what can be proved of them, and their text in a graph.

Nothing here knows an array library. `attnc.torch._trace` builds these formulas from PyTorch's ops.
"""
