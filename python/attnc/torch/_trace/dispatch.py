"""The tensors that a traced function sees, and the way from their ops to `ops`."""

import contextlib
import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnc._errors import UnsupportedError
from attnc._ir.algebra import at_place
from attnc._ir.nodes import Place, current, refusal
from attnc.torch._trace import recipes, strides, subclasses
from attnc.torch._trace.detaching import as_in_this_mode, detached, has_gradient
from attnc.torch._trace.modes import has_users_mode
from attnc.torch._trace.naming import CONSTANTS
from attnc.torch._trace.numbers import BINARY_OPERATORS, concrete, is_number
from attnc.torch._trace.ops import OPS, VIEWS
from attnc.torch._trace.ops.factories import causal_bias, is_causal_bias
from attnc.torch._trace.values import Value, as_value, source_value, written_cast

_OWN = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))  # attnc's folder
PACKAGES = os.path.dirname(torch.__file__) + os.sep, _OWN + os.sep
_NEEDS_CONTENTS = ("bool", "int", "float", "index", "contains")
# They return the tensor itself where it has the type already.
_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double", "long", "int", "bool")
_NO_OPS = ("cpu", "cuda", "positive", "__pos__")
_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "bmm", "mm", "baddbmm", "einsum")
_PROPERTIES: dict[str, Any] = {x: operator.attrgetter(x) for x in ("T", "mT")}
_PROPERTIES["detach"] = torch.detach
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def place_of(op: str) -> Place:
    """The innermost line that is neither PyTorch's nor attnc's."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGES):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, op)


@dataclass
class Memory:
    """What a tensor shares with its views."""

    is_input: bool = False
    version: int = 0


class Traced(torch.Tensor):
    """A `Value` that passes for a tensor."""

    traced_value: Value
    traced_memory: Memory
    traced_version: int
    traced_base: "tuple[Traced, Any] | None" = None  # a slice's tensor, and its key
    traced_class: type = torch.Tensor
    traced_origin: Any = None  # a captured tensor's proxy, which has its attributes
    traced_attributes: dict[str, Any]  # those of any other
    traced_objection: str | None = None  # to any op on it
    traced_making: strides.Making | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.traced_class

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        origin = _origin(self)
        return self.traced_attributes if origin is None else vars(origin)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("traced_") and (origin := _origin(self)) is not None:
            return getattr(origin, name)
        if not name.startswith("traced_") and name in self.traced_attributes:
            return self.traced_attributes[name]
        if not hasattr(self.traced_class, name) or hasattr(torch.Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        with at_place(place_of(name)):
            raise refusal(
                f"can't be traced on a {self.traced_class.__name__} that the function computed; "
                "read it from the input"
            )

    def __setattr__(self, name: str, item: Any) -> None:
        if name.startswith("traced_"):
            object.__setattr__(self, name, item)
        elif inspect.isdatadescriptor(getattr(torch.Tensor, name, None)):
            with at_place(place_of(name)):
                raise refusal("can't be set in a fused function; set it outside")
        elif (origin := _origin(self)) is not None:
            setattr(origin, name, item)
        else:
            self.traced_attributes[name] = item

    def __delattr__(self, name: str) -> None:
        del vars(self)[name]

    def __hash__(self) -> int:
        if (origin := _origin(self)) is not None:
            origin.traced_capture.compared.add("")  # a set or a dict goes by identity
        return id(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise UnsupportedError("this tensor stood in for one during a trace, and has no contents")


def _origin(tensor: Traced) -> Any:
    return tensor.traced_origin if tensor.traced_value.trace is current(None) else None


def wrap(item: Any, memory: Memory | None = None) -> Any:
    if isinstance(item, Value):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensor = torch.empty(0, device="cpu").as_subclass(Traced)
        tensor.traced_value, tensor.traced_memory = item, memory or Memory()
        tensor.traced_version, tensor.traced_attributes = tensor.traced_memory.version, {}
        return tensor
    if isinstance(item, tuple) and item and isinstance(item[0], Value):
        return getattr(type(item), "_make", tuple)(wrap(part, memory) for part in item)
    return item


def unwrap(item: Any) -> Any:
    if type(item) is Traced:
        if item.traced_value.trace is not current():
            raise refusal("uses a tensor that was kept from an earlier trace; make it anew")
        if item.traced_version != item.traced_memory.version:
            raise refusal("uses a tensor after a view of it was changed in place; use torch.where")
        if item.traced_objection:
            raise refusal(item.traced_objection)
        return item.traced_value
    if is_causal_bias(item):
        return causal_bias(vars(item).__getitem__)
    if isinstance(item, torch.Tensor):
        current().reusable = False  # nothing says where a later call would find it
        if name := subclasses.overridden(type(item)):
            raise refusal(f"the {name} of a {type(item).__name__} can't be traced; use a tensor")
        with torch._C.DisableTorchFunction():
            return source_value("table", item, None)
    if isinstance(item, tuple | list):
        return (list if isinstance(item, list) else tuple)(map(unwrap, item))
    return item


def _loses_gradient(value: Value) -> bool:
    is_float = value.dtype.is_floating_point
    return is_float and not torch.is_grad_enabled() and has_gradient(value.anywhere())


def _with_gradient_of_op(name: str, args: Any, options: dict[str, Any], result: Any) -> Any:
    """Under no_grad(), an op that returns its own operand keeps that one's gradient."""
    if name == "detach":
        return detached(result)
    if (name == "contiguous" or "memory_format" in options) and _loses_gradient(result):
        current().alters_gradients = "no_grad() on an op that may or may not copy"
    first: Any = args[0] if args else options.get("input")
    if (name == "dropout" and result is first) or (name == "flatten" and result.rank == first.rank):
        return result
    return as_in_this_mode(result)


def _overwrite(target: Any, result: Value) -> Any:
    if type(target) is not Traced or target.traced_memory.is_input:
        raise refusal("would change one of the function's inputs; use the op that makes a copy")
    old = target.traced_value
    if _loses_gradient(old):  # PyTorch would keep that of the old numbers
        current().alters_gradients = "no_grad() to change a tensor in place"
    target.traced_value = OPS["expand_as"](written_cast(result, old.dtype), old)
    if target.traced_base:
        base, key = target.traced_base
        _overwrite(base, OPS["__setitem__"](unwrap(base), key, target.traced_value))
    target.traced_memory.version += target.traced_base is None
    target.traced_version = target.traced_memory.version
    return target


def _shows_no_copy(tensor: Any, options: dict[str, Any]) -> bool:
    """Whether `contiguous` gives a captured tensor itself, and the function could tell.

    Only then do its strides bear on the trace.
    """
    origin = _origin(tensor) if type(tensor) is Traced else None
    if origin is None:
        return bool(type(tensor) is Traced and tensor.traced_attributes)
    may_ask = bool(origin.traced_capture.compared) or tensor.traced_class is not torch.Tensor

    def test(real: torch.Tensor) -> bool:
        return bool(may_ask or vars(real)) and real.is_contiguous(**options)

    return bool(origin.traced_capture.observe(origin.traced_slot, test))


def _gathers(key: Any) -> bool:
    """A tensor with no axes gives a view, as a number does. A mod's indices only seem to be so."""
    if isinstance(key, Value):
        return bool(key.rank or key.at(()).free)
    return isinstance(key, list)


def _run(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], real: Any = None) -> Any:
    """`real` is PyTorch's own function, if that is known."""
    in_place = name == "__setitem__"
    if kwargs.pop("inplace", False):
        in_place, real = True, real and functools.partial(real, inplace=True)
    if name not in OPS and name.removesuffix("_") in OPS.keys() - VIEWS:
        name, in_place = name.removesuffix("_"), True
    if name.startswith("__i") and name[3:-2] in BINARY_OPERATORS:
        name, in_place = f"__{name[3:]}", True
    if name.strip("_") in ("item", "tolist", "numpy", "is_nonzero", "equal", "allclose") or (
        name.startswith("__") and name.strip("_") in _NEEDS_CONTENTS
    ):
        raise refusal(
            "Python can't branch on a tensor's contents, or read them, in a fused function; use "
            "torch.where, and &, | and ~ for `and`, `or` and `not`"
        )
    if name not in OPS or kwargs.pop("out", None) is not None:
        raise refusal("this op can't be traced; compute it outside the function, and pass it in")
    values = unwrap(args)
    named = {key: unwrap(item) for key, item in kwargs.items()}
    options = {_KEYWORDS.get(key, key): item for key, item in named.items()}
    known = len(current().sources)
    try:
        inspect.signature(OPS[name]).bind(*values, **options)
        result = OPS[name](*values, **options)
    except (AttributeError, TypeError) as error:
        raise refusal(f"can't be traced with these arguments: {error}") from None
    result = _with_gradient_of_op(name, values, options, result)
    if in_place:
        _overwrite(args[0], result)
        result, real = args[0].traced_value, real and functools.partial(recipes.on_a_copy, real)
    if real and not any(source.is_seed for source in current().sources[known:]):
        recipes.note(result, real, values, named)
    if name in _PRODUCTS:
        current().products.append(result)
    if in_place:
        return args[0]
    if name not in VIEWS or not args or not isinstance(args[0], torch.Tensor):
        return wrap(result)
    if name in _CASTS and isinstance(result, Value) and result.dtype == values[0].dtype:
        return wrap(result) if options.get("copy") else args[0]
    if name == "dropout":
        return args[0] if result is values[0] else wrap(result)
    if name in _NO_OPS or (name == "contiguous" and _shows_no_copy(args[0], options)):
        return args[0]
    copied = isinstance(result, Value) and result.dtype != values[0].dtype
    if name == "__getitem__":
        keys = values[1] if isinstance(values[1], tuple) else values[1:]
        copied = any(map(_gathers, keys))
    memory = args[0].traced_memory if type(args[0]) is Traced else Memory(is_input=True)
    view = wrap(result, None if copied else memory)
    if name == "__getitem__" and not copied:
        view.traced_base = args[0], values[1]
    return view


def _tensors_in(items: Any) -> Iterator[Any]:
    for item in items:
        if type(item) is Traced:
            yield item
        elif issubclass(type(item), tuple | list):
            yield from _tensors_in(item)


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    return _call(name, None, args, kwargs)


def _call(name: str, real: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with at_place(place_of(name.strip("_"))), torch._C.DisableTorchFunction():
        result = _run(name, args, kwargs, real)
    operands = list(_tensors_in((*args, *kwargs.values())))
    for n, tensor in enumerate(_tensors_in((result,))):
        if not any(tensor is x for x in operands):
            part = None if tensor is result else n
            tensor.traced_making = strides.Making(name, args, kwargs, operands, part)
    kinds = (x.traced_class for x in operands)
    if kind := next(filter(subclasses.is_inherited, kinds), None):
        for tensor in _tensors_in((result,)):
            tensor.traced_class = kind
    return result


def _constant(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A tensor of numbers that stand in the code."""
    if function.__name__.endswith("tensor") and (is_number(args[0]) or type(args[0]) is Traced):
        if type(args[0]) is Traced and function.__name__ == "as_tensor":
            return _run("to", args, kwargs, function)
        value = as_value(given := unwrap(args[0]))
        value = detached(written_cast(value, kwargs.get("dtype") or value.dtype))
        recipes.note(value, function, [given], kwargs)
        return wrap(value)
    options = {key: concrete(item) for key, item in kwargs.items()} | {"device": "cpu"}
    return wrap(source_value("constants", function(*concrete(args), **options), None))


class Tracing(TorchFunctionMode):
    """Catches the ops that are functions, and with them those that take no tensor."""

    _is_suspended = False

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For code that runs on the real objects."""
        outer, self._is_suspended = self._is_suspended, True
        try:
            yield
        finally:
            self._is_suspended = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_suspended:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", str(func))
        if name == "__get__":
            name = func.__self__.__name__
        if name in ("device", "promote_types", *_SWITCHES):
            return func(*args, **kwargs)
        if name == "_assert" and not isinstance(args[0], torch.Tensor):
            return func(bool(args[0]), *args[1:], **kwargs)
        if isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
            name = str(func).removeprefix("aten.").removesuffix(".default")
        if name in CONSTANTS and args:
            with at_place(place_of(name)), torch._C.DisableTorchFunction():
                return _constant(func, args, kwargs)
        if name not in OPS:
            name = name.removeprefix("special_").removeprefix("linalg_")
        return _call(name, func, args, dict(kwargs))


@functools.cache
def _method(name: str, real: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Goes around PyTorch's argument parser, which would read the sizes that it is given."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if real is None or not has_users_mode():
            return _call(name, real or _PROPERTIES.get(name), args, kwargs)
        current().reusable = False
        return real(*args, **kwargs)  # by way of that mode, to `Tracing`

    return method


def direct(item: Any) -> Any:
    """The stand-in for a library's function."""
    if isinstance(item, BuiltinFunctionType) and item.__module__ == "torch":
        return _method(item.__name__, item) if item.__name__ in OPS else item
    return item


def _rows(tensor: Traced) -> Iterator[Any]:
    yield from _call("unbind", torch.unbind, (tensor,), {})


def _requires_grad(tensor: Traced) -> Any:
    if tensor.traced_origin is not None:
        return tensor.traced_origin.requires_grad
    current().alters_gradients = "requires_grad of a tensor that it computed"
    return False  # in the calls that this trace may serve


def _of_input(name: str) -> property:
    def get(tensor: Traced) -> Any:
        origin = tensor.traced_origin
        return call(name, tensor) if origin is None else getattr(origin, name)

    return property(get)


def _is_contiguous(tensor: Traced, **options: Any) -> Any:
    origin = tensor.traced_origin
    if origin is None:
        with at_place(place_of("is_contiguous")), torch._C.DisableTorchFunction():
            return strides.is_contiguous(tensor, **options)
    test = operator.methodcaller("is_contiguous", **options)
    return origin.traced_capture.observe(origin.traced_slot, test)


def _new_tensor(tensor: Traced, data: Any, dtype: Any = None, **_: Any) -> Any:
    with at_place(place_of("new_tensor")), torch._C.DisableTorchFunction():
        return _constant(torch.tensor, (data,), {"dtype": dtype or tensor.dtype})


def _describe(tensor: Traced) -> str:
    return f"<traced {tensor.traced_value.dtype} tensor of shape {tensor.traced_value}>"


for _name in (*OPS, *(f"{name}_" for name in OPS), *(f"__i{name}__" for name in BINARY_OPERATORS)):
    if callable(getattr(torch.Tensor, _name, None)):
        setattr(Traced, _name, _method(_name, getattr(torch.Tensor, _name)))
for _name, _member in {
    "where": lambda self, condition, other: _call(
        "where", torch.where, (condition, self, other), {}
    ),
    "new_tensor": _new_tensor,
    "is_contiguous": _is_contiguous,
    "grad": _of_input("grad"),
    "is_leaf": _of_input("is_leaf"),
    "shape": property(_method("size")),
    "ndim": property(_method("dim")),
    "T": property(_method("T")),
    "mT": property(_method("mT")),
    "mH": property(_method("mT")),
    "data": property(_method("detach")),
    "dtype": property(lambda self: self.traced_value.dtype),
    "device": property(lambda self: self.traced_value.trace.device),
    "is_cuda": property(lambda self: self.device.type == "cuda"),
    "is_cpu": property(lambda self: self.device.type == "cpu"),
    "is_nested": property(lambda self: False),
    "layout": property(lambda self: torch.strided),
    "requires_grad": property(_requires_grad),
    "__iter__": _rows,
    "__repr__": _describe,
    "__format__": lambda self, _: _describe(self),
}.items():
    setattr(Traced, _name, _member)
