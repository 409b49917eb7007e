"""Gives a stand-in for all that a function can reach, and notes the way to each.

The notes are `Step`s. A later call follows them from its own function and arguments, which finds
its tensors and numbers afresh, and checks that all else is as it was. A trace is reused only if the
steps are all that it depends on and it changed nothing: any other is made again at each call.
"""

import collections
import contextlib
import enum
import functools
import inspect
import math
import numbers
import operator
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnc._ir.nodes import Place, Symbol, current, new_symbol
from attnc.torch._eager.launcher import are_transforms_active
from attnc.torch._trace import attentions, libraries, modules, subclasses
from attnc.torch._trace.containers import ContainerProxy
from attnc.torch._trace.dispatch import Memory, Traced, Tracing, wrap
from attnc.torch._trace.functions import Functions
from attnc.torch._trace.modes import ambient_modes, has_users_mode
from attnc.torch._trace.numbers import Number
from attnc.torch._trace.ops.factories import causal_bias, is_causal_bias
from attnc.torch._trace.ops.layout import Shape
from attnc.torch._trace.proxies import ObjectProxy, as_key, is_proxy, proxy_for
from attnc.torch._trace.steps import Route, Step, computed, computed_getter
from attnc.torch._trace.storage import Storage
from attnc.torch._trace.values import source_value

# The public functions import the tracer, so it knows them by name.
_SDPA = "attnc.torch._sdpa", "scaled_dot_product_attention"
_FUSED = "attnc.torch._fused_function"
_FLASH = ("attnc.torch._flash", "attnc.torch._kvcache")
_CONTAINERS = ("collections", "weakref", "_weakrefset", "torch.utils.weak")
_CONSTANTS = (
    *(type(None), bool, str, bytes, range, frozenset, type(...), enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_CODE = operator.attrgetter("__code__")


def _tensor_kind(x: torch.Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.ndim, x.layout, x.is_nested, x.is_neg()


def _may_need_gradient(x: torch.Tensor) -> bool:
    """A mapped tensor hides whether it does."""
    return x.requires_grad or are_transforms_active()


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, types.MethodType) and a == b)


def _is_computed(owner: Any, name: str) -> bool:
    """Whether reading an attribute runs Python code, which may give another value each time."""
    if isinstance(owner, torch.Tensor | type | types.ModuleType):
        return False
    if isinstance(type(owner).__getattribute__, types.FunctionType):
        return True
    fallback = getattr(type(owner), "__getattr__", torch.nn.Module.__getattr__)
    found = inspect.getattr_static(owner, name, fallback)
    if found is fallback:
        return fallback is not torch.nn.Module.__getattr__
    getter = getattr(type(found), "__get__", None)
    return isinstance(found, property) or isinstance(getter, types.FunctionType)


def _is_function_apply(value: Any) -> bool:
    """Whether it is an autograd.Function's `apply`, which later PyTorch has in C."""
    return (
        isinstance(value, types.MethodType | types.BuiltinMethodType)
        and isinstance(value.__self__, torch.autograd.function.FunctionMeta)
        and value == vars(torch.autograd.Function)["apply"].__get__(None, value.__self__)
    )


def _is_sdpa(value: Any) -> bool:
    """By its globals and code, since a user's wrapper may have taken its name."""
    is_function = isinstance(value, types.FunctionType)
    return is_function and (value.__globals__.get("__name__"), value.__code__.co_name) == _SDPA


class Capture:
    def __init__(self, root: Any, exact: bool, merges: bool) -> None:
        self.trace = current()
        self.trace.slots.append(root)
        self.exact = exact
        self.merges = merges  # a tensor or tuple that is reached twice gets one stand-in
        self.has_repeats = False  # one has got two
        self.has_proxies = False  # through which more code may be reached later
        self.compared: set[str] = set()  # the names that follow an `is`
        self.steps: list[Step] = []
        self.aliases: list[tuple[int, int]] = []
        self.tensors: list[int] = []
        self.kept: list[Any] = []  # what a step knows by its id
        self.members: dict[types.ModuleType, dict[str, Any]] = {}  # PyTorch's, that were read
        self.mode = Tracing()
        self.functions = Functions(self)
        self.storage = Storage(self)
        self.by_identity: dict[int, tuple[int, Any, Any]] = {}  # slot, stand-in, original
        self._by_path: dict[tuple[int, Any], tuple[Any, Any]] = {}  # original, stand-in
        self._trusted: dict[int, Any] = {}
        self._reads: collections.Counter[tuple[int, str]] = collections.Counter()
        self._modes = ambient_modes()
        self.trace.records = torch.is_grad_enabled()
        self.trace.needs_gradient = functools.cache(self._needs_gradient)

    def _needs_gradient(self, number: int) -> bool:
        source = self.trace.sources[number]
        if source.held is not None:
            with torch._C.DisableTorchFunction():
                return bool(source.held.requires_grad)
        return bool(source.compute or self.observe(source.slot, _may_need_gradient))

    def route(self) -> Route:
        distinct = [slot for slot, _, _ in self.by_identity.values()] if self.compared else []
        return Route(self.steps, self.aliases, distinct)

    def finish(self) -> None:
        """Applies the function's remaining writes."""
        self.functions.finish()
        self.storage.finish()
        for module, members in self.members.items():
            self._watch(module, members)
        runs_users_code = self.has_proxies or self.functions.has_copies
        self.trace.reusable &= not (runs_users_code and has_users_mode())  # a mode is unwatched
        self.trace.reusable &= ambient_modes() == self._modes

    def _watch(self, module: types.ModuleType, members: dict[str, Any]) -> None:
        """The step that knows the module by its id tests these instead, so that none is added."""
        test, expected = (
            operator.attrgetter("__name__", *members),
            (module.__name__, *members.values()),
        )
        for n, step in enumerate(self.steps):
            if step.test is id and step.expected == id(module):
                self.steps[n] = step._replace(test=test, expected=expected)
                return
        self._add(Step(lambda _: module, 0, test, expected), module)

    def close(self) -> None:
        """What outlives the trace must not keep the caller's tensors alive."""
        for table in self.trace.slots, self.by_identity, self._by_path:
            table.clear()
        self.functions = Functions(self)
        self.trace.needs_gradient = lambda _: False

    def _add(self, step: Step, value: Any) -> int:
        self.steps.append(step)
        self.trace.slots.append(value)
        return len(self.steps)

    def note(self, parent: int, get: Callable[[Any], Any], test: Callable[[Any], Any]) -> int:
        with torch._C.DisableTorchFunction():
            value = get(self.trace.slots[parent])
            return self._add(Step(get, parent, test, test(value)), value)

    def observe(self, slot: int, test: Callable[[Any], Any]) -> Any:
        return self.steps[self.note(slot, lambda real: real, test) - 1].expected

    def reach(self, parent: int, key: Any, get: Callable[[Any], Any], name: str) -> Any:
        """The stand-in for `get` of a slot. `key` tells it from the slot's other members."""
        with torch._C.DisableTorchFunction():
            value = get(self.trace.slots[parent])
            known = self._by_path.get((parent, key))
            if known is None or not _is_same(known[0], value):
                known = self._by_path[parent, key] = value, self._stand_in(parent, get, value, name)
        return known[1]

    def member(self, slot: int, name: str, label: str | None = None) -> Any:
        return self.reach(slot, name, operator.attrgetter(name), label or name)

    def attribute(self, slot: int, name: str, label: str) -> Any:
        """A getter runs for real, once for each time that the function reads the attribute."""
        owner = self.trace.slots[slot]
        if not _is_computed(owner, name):
            return self.member(slot, name, label)
        count = 0 if self.exact else self._reads[id(owner), name]  # an input is saved once
        self._reads[id(owner), name] += 1
        get = computed_getter(name, count)
        # A later call runs it under the modes that the call starts with.
        self.trace.reusable &= ambient_modes() == self._modes
        with self._running_real_code():
            try:
                get(owner)
            except Exception as error:  # which the function may catch
                self.trace.reusable &= isinstance(error, AttributeError)
                raise
        return self.reach(slot, (name, count), get, label)

    def constant(self, value: Any, name: str) -> Any:
        """The stand-in for an object that later calls have too."""
        return self.reach(0, id(value), lambda _: value, name)

    def class_stand_in(self, kind: type) -> Any:
        is_plain = self.trace is not current(None) or libraries.is_fixed(kind)
        return kind if is_plain else self.constant(kind, kind.__name__)

    def trusted(self, item: Any) -> Any:
        if id(item) not in self._trusted:
            self.kept.append(item)
            self._trusted[id(item)] = libraries.stand_in_for(self, item)
        return self._trusted[id(item)]

    def remember(self, parent: int, key: Any, value: Any, stand_in: Any) -> None:
        """The function has set this member itself."""
        self._by_path[parent, key] = value, stand_in

    def stored(self, item: Any, now: bool = False, place: Place | None = None) -> Any:
        return self.storage.stored(item, now, place)

    def is_copied_scope(self, scope: object) -> bool:
        return self.functions.is_copied_scope(scope)

    @contextlib.contextmanager
    def _running_real_code(self) -> Iterator[None]:
        self.functions.store()
        with self.mode.suspended():
            yield
        self.functions.load()

    @contextlib.contextmanager
    def writing(self, lasts: bool = True) -> Iterator[None]:
        """Around a change to the real objects, which each call must then make for itself."""
        self.trace.reusable &= not lasts
        computed.results.clear()
        with self._running_real_code():
            yield

    def construct(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The instance gets no proxy, so its methods go unwatched."""
        self.trace.reusable &= issubclass(kind, tuple) and not libraries.has_own_methods(kind)
        self.functions.scan_class(kind)
        self.functions.store()
        instance = kind(*args, **kwargs)
        self.functions.load()
        self.storage.made.append(instance)
        return instance

    def operand(self, parent: int, number: int, name: str) -> Any:
        """An argument of one of attnc's own functions, which ask a tensor for nothing but ops."""
        get = operator.itemgetter(number)
        value = get(self.trace.slots[parent])
        if not isinstance(value, torch.Tensor) or is_causal_bias(value):
            return self.reach(parent, number, get, name)
        with torch._C.DisableTorchFunction():
            return self._tensor(value, self.note(parent, get, _tensor_kind), name)

    def _stand_in(self, parent: int, get: Callable[[Any], Any], value: Any, name: str) -> Any:
        def note(test: Callable[[Any], Any]) -> int:
            return self._add(Step(get, parent, test, test(value)), value)

        if type(value) is Traced or is_proxy(value):  # the function left it there
            self.trace.reusable = False
            note(type)
            return value
        if any(value is function for function in modules.CALLS):
            note(id)
            return modules.call_module
        if value is None or type(value) is bool or libraries.is_fixed(value):
            note(id)
            return self.trusted(value)
        if isinstance(value, (*_CONSTANTS, tuple, numbers.Real)) and self._is_unwatched(value):
            self.trace.reusable = False
            if not isinstance(value, tuple):
                note(type)
                return value
        if isinstance(value, _CONSTANTS):
            note(lambda x: (type(x), x))
            return value
        if isinstance(value, numbers.Real):
            return self._number(value, note, name)
        if isinstance(value, slice):
            slot = note(type)
            return slice(*(self.member(slot, part, name) for part in ("start", "stop", "step")))
        if _is_function_apply(value):
            return self._apply(value, note(type), name)
        if isinstance(value, types.MethodType):
            slot = note(type)
            return types.MethodType(*(self.member(slot, x, name) for x in ("__func__", "__self__")))
        if is_causal_bias(value):
            slot = note(type)
            return wrap(causal_bias(lambda member: self.member(slot, member)))
        if id(value) in self.by_identity:
            if self.merges or not isinstance(value, torch.Tensor | tuple):
                first, stand_in, _ = self.by_identity[id(value)]
                self.aliases.append((first, note(type)))
                return stand_in
            self.has_repeats |= isinstance(value, torch.Tensor) or bool(value)
        if _is_sdpa(value):
            note(id)
            return attentions.nested_attention
        if isinstance(value, types.FunctionType) and value.__module__ in _FLASH:
            note(_CODE)
            return functools.partial(attentions.refuse_flash, value.__name__)
        slot = len(self.trace.slots)

        def register(stand_in: Any) -> Any:
            self.by_identity.setdefault(id(value), (slot, stand_in, value))
            return stand_in

        if isinstance(value, torch.Tensor):
            tensor = self._tensor(value, note(_tensor_kind), name)
            return register(subclasses.adopt(tensor, value, ObjectProxy(self, slot, name)))
        if isinstance(value, tuple):
            return register(self._tuple(value, note(lambda x: (type(x), len(x))), name))
        if libraries.is_compiled(value):
            return register(self.member(note(type), "_torchdynamo_orig_callable", name))
        if isinstance(value, types.FunctionType):
            return self.functions.copy(value, note(_CODE), register)
        return register(self._object(value, note(type), name))

    def _is_unwatched(self, value: Any) -> bool:
        """For an object that the function gets as it is, or as a copy of its class."""
        if type(value) in (int, float, str, tuple, Number) or type(value).__module__ == "numpy":
            return False
        if isinstance(value, enum.Enum):
            members = [x for key, x in vars(value).items() if key == "_value_" or key[0] != "_"]
        else:
            members = list(value) if isinstance(value, frozenset) else []
            members += getattr(value, "__dict__", {}).values()
        is_plain = all(isinstance(x, (*_CONSTANTS, int, float)) for x in members)
        return not is_plain or libraries.has_own_methods(type(value))

    def _tensor(self, value: torch.Tensor, slot: int, name: str) -> Any:
        self.tensors.append(slot)
        return wrap(source_value(name, value, slot), Memory(is_input=True))

    def _tuple(self, value: tuple[Any, ...], slot: int, name: str) -> Any:
        items = [self.reach(slot, n, operator.itemgetter(n), name) for n in range(len(value))]
        kind = Shape if isinstance(value, torch.Size) else type(value)
        try:
            copy = tuple.__new__(kind, items)
        except TypeError:  # a structure that C code defines, such as what `topk` returns
            return kind(items)
        getattr(copy, "__dict__", {}).update(getattr(value, "__dict__", {}))
        return copy

    def _apply(self, method: Any, slot: int, name: str) -> Any:
        base: Any = torch.autograd.Function
        owner = self.member(slot, "__self__", name)
        current().alters_gradients = "an autograd.Function"
        if method.__self__.setup_context is not base.setup_context:
            return owner.forward
        return functools.partial(owner.forward, torch.autograd.function.FunctionCtx())

    def _number(self, value: Any, note: Callable[..., int], name: str) -> Any:
        if not isinstance(value, numbers.Integral) and not math.isfinite(value):
            note(repr)  # the compiler must see an infinity to know a mask
            return float(value)
        whole = isinstance(value, numbers.Integral)
        return Number(new_symbol(Symbol(name, note(type)), "int" if whole else "float"), value)

    def _object(self, value: Any, slot: int, name: str) -> Any:
        kind = type(value)
        if isinstance(value, functools.partial) and not libraries.has_own_methods(kind):
            function, args, keywords = (self.member(slot, x) for x in ("func", "args", "keywords"))
            return functools.partial(function, *args, **keywords)
        if kind.__name__ == "_lru_cache_wrapper":
            return functools.partial(self._cached, slot, self.member(slot, "__wrapped__", name))
        if any(base.__module__ == _FUSED for base in kind.__mro__):
            if self.member(slot, "_deterministic"):
                attentions.sum_in_order()
            return self.member(slot, "__wrapped__", name)
        self.has_proxies = True
        if kind in (list, dict, set) or (
            kind.__module__ in _CONTAINERS and isinstance(value, Collection)
        ):
            return proxy_for(ContainerProxy, self, slot, name)
        has_members = hasattr(value, "__dict__") or hasattr(value, "__slots__")
        if has_members and not isinstance(
            value, TorchFunctionMode
        ):  # which compares real functions
            return proxy_for(ObjectProxy, self, slot, name)
        self.trace.reusable = False  # its state is out of sight
        if isinstance(owner := getattr(value, "__self__", None), list | dict):
            self.stored(owner)  # its method may put stand-ins there
        return value

    def _cached(self, slot: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function under `lru_cache`. Tensors that it makes are formulas, and so need no cache.

        Anything else that it returns may be shared, or be older than what it was computed from.
        """
        given = *args, *kwargs.values()
        result = function(*args, **kwargs)
        parts = result if isinstance(result, tuple) else (result,)
        if any(type(x) in (Traced, types.FunctionType) for x in (*parts, *given)) or (
            Number in map(type, given) and all(isinstance(x, numbers.Real) for x in parts)
        ):
            return result
        options = {key: as_key(item) for key, item in kwargs.items()}
        call = operator.methodcaller("__call__", *map(as_key, args), **options)
        return self.reach(slot, call, call, function.__name__)
