"""Whether a function writes to an operand, which only the ops that it dispatches can tell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnc.torch._compile.examples import Example, hint

_native: Any = torch._C


def _storages_in(item: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(item) if isinstance(x, Tensor)]


class _Writes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = (x.name for x in func._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        # It also knows what a schema leaves out: that training updates running statistics.
        schema = _native._SchemaInfo(func._schema)
        schema.add_argument_values({x: y for x, y in given.items() if isinstance(y, bool)})
        self.storages += _storages_in([y for x, y in given.items() if schema.is_mutable(x)])
        return func(*args, **kwargs or {})


def _fresh(item: Any) -> Any:
    """Floats all get one type, since autocast may have made the call's own agree."""
    if not isinstance(item, Tensor):
        return hint(item)
    dtype = torch.float32 if item.is_floating_point() else item.dtype
    return Example.of(item)._replace(dtype=dtype, requires_grad=False).made(torch.empty)


def changes_operands(function: Callable[..., Any], args: Any, options: Any) -> bool:
    """Runs it on fake tensors of its own. One that can't be run so may change anything."""
    try:
        with FakeTensorMode(shape_env=ShapeEnv()), torch.no_grad():
            args, options = given = map_aggregate((args, options), _fresh)
            with (writes := _Writes()):
                function(*args, **options)
            return any(x is y for x in _storages_in(given) for y in writes.storages)
    except Exception:
        return True
