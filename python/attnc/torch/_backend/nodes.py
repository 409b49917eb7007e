"""What a node of Dynamo's graph is and does. That graph has PyTorch's functions, as written."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.func import debug_unwrap
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from attnc.torch._backend.effects import changes_operands
from attnc.torch._compile.examples import hint

PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
SDPA = "scaled_dot_product_attention"
VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"),
    *("transpose", "swapaxes", "permute", "movedim", "mT", "numpy_T", "getattr", "getitem"),
    *("expand", "repeat", "repeat_interleave", "rearrange"),
}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
SCALINGS = {"mul", "div", "truediv"}
_UPDATES = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
_changers: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()  # as far as they were asked about
_TORCH = Path(torch.__file__).parent


def name_of(node: Node) -> str:
    """Of the function or method, without the underscores of a special one."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = str(getattr(node.target, "__name__", node.target))
    return name[2:-2] if name.startswith("__") else name


def value_of(item: Any) -> Any:
    return item.meta.get("example_value") if isinstance(item, Node) else item


def tensors_of(node: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value_of(node)) if isinstance(x, Tensor)]


def operands_of(node: Node) -> list[Node]:
    return [x for x in node.all_input_nodes if tensors_of(x)]


def count_of(node: Node) -> int:
    """The elements of its largest tensor."""
    return max((hint(x.numel()) or 0 for x in tensors_of(node)), default=0)


def factors_of(node: Node) -> list[Node]:
    """Of a product; `baddbmm` has an addend before them."""
    given = tree_leaves((node.args, node.kwargs))
    return [x for x in given if isinstance(x, Node) and tensors_of(x)][-2:]


def _is_weight(node: Node) -> bool:
    """A parameter, or a view or a cast of one."""
    while name_of(node) in VIEWS | CASTS | {"t"} and operands_of(node):
        node = operands_of(node)[0]
    return isinstance(value_of(node), torch.nn.Parameter)


def multiplies_activations(node: Node) -> bool:
    """A projection has a matrix of weights, with no batch, and an outer product adds nothing up."""
    if name_of(node) not in PRODUCTS:
        return False
    factors = [value_of(x) for x in factors_of(node)]
    if len(factors) < 2 or any(not isinstance(x, Tensor) or x.ndim < 2 for x in factors):
        return False
    if any(x.ndim == 2 for x in factors) and (
        name_of(node) == "einsum" or any(map(_is_weight, factors_of(node)))
    ):
        return False
    if name_of(node) != "einsum":
        return bool(hint(factors[0].shape[-1]) != 1)
    given, arrow, kept = str(node.args[0]).replace(" ", "").partition("->")
    return not arrow or bool(set(kept).intersection(*given.split(",")[-2:]))


def sets_mode(node: Node) -> bool:
    """As those that enter `torch.no_grad` or `torch.autocast` do."""
    name = name_of(node)
    return name.startswith(("_enter_", "_exit_", "_set_", "set_autocast")) and not tensors_of(node)


def is_opaque(node: Node) -> bool:
    """Whether it is anything but a plain function or method of PyTorch's or Python's."""
    if node.op != "call_function":
        return node.op != "call_method"
    if name_of(node) in ("mT", "numpy_T"):  # which a later Dynamo writes as ATen's ops
        return False
    kinds = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
    module = str(getattr(node.target, "__module__", None) or "torch").lstrip("_")
    if module == "einops.einops" and name_of(node) in ("rearrange", "repeat"):
        return False
    return isinstance(node.target, kinds) or not module.startswith(
        ("torch", "operator", "builtins", "math")
    )


def _call_method(name: str, owner: Any, /, *args: Any, **options: Any) -> Any:
    return getattr(owner, name)(*args, **options)


def may_keep_state(node: Node) -> bool:
    """Whether it may change an operand with no sign in its name, as running statistics are."""
    name = name_of(node)
    if is_opaque(node) or name.startswith("_"):
        return True
    if node not in _changers:
        args: Any = map_arg((node.args, node.kwargs), value_of)
        target: Any = node.target
        function = functools.partial(_call_method, target) if node.op == "call_method" else target
        _changers[node] = bool(operands_of(node)) and changes_operands(function, *args)
    return _changers[node]


def nodes_within(node: Node) -> list[Node]:
    """Those of an autograd.Function's forward pass."""
    if name_of(node) != "autograd_function_apply":
        return []
    body: Any = node.args[0]
    return list(getattr(node.graph.owning_module, body.target).graph.nodes)


def is_repeatable(node: Node) -> bool:
    """Whether the same operands give the same result."""
    name = name_of(node)
    return not (
        is_opaque(node)
        or any(x in name for x in ("rand", "dropout", "bernoulli", "multinomial"))
        or name.startswith(("empty", "new_empty", "normal", "item"))
    )


def storages_of(nodes: Iterable[Any]) -> set[StorageWeakRef]:
    tensors = (x for node in nodes for x in tensors_of(node) if x.layout == torch.strided)
    return {StorageWeakRef(debug_unwrap(x).untyped_storage()) for x in tensors}  # type: ignore[no-untyped-call]


def written_by(node: Node) -> set[StorageWeakRef]:
    """The memory that it may change. Of an op that isn't known, that is all that ever changes."""
    name = name_of(node)
    is_own = str(getattr(node.target, "__module__", "")).startswith(__package__)
    if not name or is_own or name == "attnc_fuse":
        return set()
    if name in _UPDATES or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return storages_of(tree_leaves(node.args[:1]))
    if "out" in node.kwargs:
        return storages_of(tree_leaves(node.kwargs["out"]))
    changed = [x for x in operands_of(node) if any(map(_has_changed, tensors_of(x)))]
    return storages_of(changed) if changed and may_keep_state(node) else set()


def _has_changed(tensor: Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def place_of(node: Node) -> tuple[str, int]:
    """The innermost line that isn't in PyTorch or in einops, if there is one."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    paths = [(Path(file), line) for file, line in frames]
    own = [x for x in paths if not x[0].is_relative_to(_TORCH) and "einops" not in x[0].parts]
    file, line = (own or paths or [(Path("<unknown>"), "0")])[-1]
    return str(file), int(line)
