"""The stand-in for a captured list, dict or set."""

import functools
import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch

from attnc.torch._trace.proxies import Proxy, as_key, is_live, is_proxy, observe

# Any other method of a container may change it.
_READERS = (
    *("keys", "values", "items", "index", "count", "copy", "union", "intersection", "difference"),
    *("symmetric_difference", "issubset", "issuperset", "isdisjoint"),
)
_OPERATORS = ("add", "mul", "rmul", "or", "ror", "and", "sub")
_PLAIN_KEYS = (str, int, float, bool, type(None), torch.dtype, torch.device)


class ContainerProxy(Proxy):
    """For a list, a dict, a set, or one of the standard library's kin of theirs."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        real, key = self.traced_real, as_key(key)
        if not is_live(self):
            return real[key]
        if isinstance(key, slice):
            return _contents(self)[key]
        if isinstance(real, Mapping) and key not in real:
            self.traced_capture.trace.reusable &= not hasattr(real, "default_factory")
            observe(self, lambda real: key in real)
        elif not isinstance(real, Mapping) and not -len(real) <= key < len(real):
            observe(self, len)
        name = key if isinstance(key, str) else self.traced_name
        get = operator.itemgetter(key)
        return self.traced_capture.reach(self.traced_slot, _path(real, key), get, name)

    def __setitem__(self, key: Any, item: Any) -> None:
        real, key, capture = self.traced_real, as_key(key), self.traced_capture
        with capture.writing():
            real[key] = value = capture.stored(item)
        if not isinstance(key, slice):
            capture.remember(self.traced_slot, _path(real, key), value, item)

    def __contains__(self, key: Any) -> bool:
        if not isinstance(self.traced_real, Mapping | Set):
            return key in _contents(self)
        key = as_key(key)
        return bool(observe(self, lambda real: key in real))

    def __len__(self) -> int:
        return int(observe(self, len))

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.traced_real, name)
        if name == "get":
            return lambda key, default=None: self[key] if key in self else default  # noqa: SIM401
        if name == "setdefault":
            return functools.partial(_setdefault, self)
        if name in _READERS:
            return getattr(_contents(self), name)
        if not callable(member):
            return observe(self, operator.attrgetter(name))
        return functools.partial(_change, self, name)

    def __radd__(self, other: Any) -> Any:
        return other + _contents(self)

    __hash__ = None  # type: ignore[assignment]


def _path(real: Any, key: Any) -> Any:
    """What tells an item from the container's others."""
    if isinstance(real, Mapping):
        return id(key) if isinstance(key, torch.Tensor) else ("item", key)
    return key + len(real) if key < 0 else key


def _setdefault(proxy: ContainerProxy, key: Any, default: Any = None) -> Any:
    if key not in proxy:
        proxy[key] = default
    return proxy[key]


def _change(proxy: ContainerProxy, name: str, /, *args: Any, **kwargs: Any) -> Any:
    real, capture = proxy.traced_real, proxy.traced_capture
    if not is_live(proxy):
        return getattr(real, name)(*args, **kwargs)
    if name in ("extend", "__iadd__") and not isinstance(real, Mapping):
        for item in list(args[0]):
            _change(proxy, "append", item)
        return proxy
    options = {key: x if callable(x) else capture.stored(x) for key, x in kwargs.items()}
    given = [dict(x) if isinstance(x, Mapping) and name != "append" else x for x in args]
    with capture.writing():
        values = [capture.stored(x, now=name != "append") for x in given]
        result = getattr(real, name)(*values, **options)
    if name == "append":
        capture.remember(proxy.traced_slot, len(real) - 1, values[0], args[0])
    return result if result is None else capture.constant(result, proxy.traced_name)


def _contents(proxy: ContainerProxy) -> Any:
    real = proxy.traced_real
    if not isinstance(real, Mapping | Set):
        return [proxy[n] for n in range(len(proxy))]
    stand_ins = {}
    for key in observe(proxy, tuple):
        is_plain = all(type(x) in _PLAIN_KEYS for x in (key if type(key) is tuple else (key,)))
        live = is_live(proxy) and not is_plain
        stand_ins[proxy.traced_capture.constant(key, proxy.traced_name) if live else key] = key
    if isinstance(real, Set):
        return set(stand_ins)
    return {stand_in: proxy[key] for stand_in, key in stand_ins.items()}


def _on_contents(name: str) -> Callable[..., Any]:
    def method(self: ContainerProxy, *args: Any) -> Any:
        others = (_contents(x) if is_proxy(x, ContainerProxy) else x for x in args)
        return getattr(_contents(self), name, lambda _: NotImplemented)(*others)

    return method


for _name in "iter", "reversed", "eq", "ne", "lt", "le", "gt", "ge", *_OPERATORS:
    setattr(ContainerProxy, f"__{_name}__", _on_contents(f"__{_name}__"))
for _name in "delitem", "iadd", "imul", "ior", "iand", "isub", "ixor":
    setattr(ContainerProxy, f"__{_name}__", functools.partialmethod(_change, f"__{_name}__"))
