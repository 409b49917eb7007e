"""What Dynamo loads when it is first asked for the back end, before it traces anything for it.

All that a function returns across a graph break counts as used, so a break in an attention layer
that returns its weights loses that attention. Two questions that layers ask, to choose among their
own kernels, break the graph though Dynamo knows their answers. It is told them here.
"""

import contextlib
from typing import Any

import torch
from torch._dynamo.variables.torch import constant_fold_functions

from attnc.torch._backend.rewriting import compile_graph


def backend(module: Any, inputs: Any, **settings: Any) -> Any:
    return compile_graph(module, inputs, **settings)


_native: Any = torch._C._functorch.is_functorch_wrapped_tensor
_ask_eagerly = torch.compiler.disable(lambda x: _native(x))  # type: ignore[no-untyped-call]
_HAS_MPS = torch.backends.mps.is_available()


def _is_wrapped(tensor: torch.Tensor) -> bool:
    return torch._C._are_functorch_transforms_active() and bool(_ask_eagerly(tensor))


def _has_mps() -> bool:
    return _HAS_MPS


_asks_mps: Any = torch.backends.mps.is_available.__wrapped__
for _question, _answer in (_native, _is_wrapped), (_asks_mps, _has_mps):
    with contextlib.suppress(ValueError):  # it has been told already
        torch.compiler.substitute_in_graph(_question, skip_signature_check=True)(_answer)
_constants: Any = constant_fold_functions
_constants.setdefault(_asks_mps)  # PyTorch 2.11 has a rule for it that comes before a substitute
