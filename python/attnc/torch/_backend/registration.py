"""Makes the back end's name known to Dynamo, without the seconds that importing that takes."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def _add_to(registry: ModuleType) -> None:
    """As the package's own entry point, which a checkout lacks."""
    from importlib.metadata import EntryPoint

    entry = EntryPoint("attnc", f"{__package__}.entry:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault("attnc", entry)


class _Watcher(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Loads the registry as usual, and then adds to it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        self._loader, spec.loader = spec.loader, self
        return spec  # type: ignore[no-any-return]

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _add_to(module)


def register() -> None:
    if _REGISTRY in sys.modules:
        _add_to(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _Watcher())
