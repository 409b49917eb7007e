"""provide_flash_attn: puts attnc's modules under FlashAttention's names."""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from attnc._errors import InvalidArgumentError
from attnc.torch._provided import flash2, flash3, padding, passes, rotary

_ORIGIN = "attnc"
_RELEASES = {"flash-attn": "2.8.3", "flash-attn-3": "3.0.0"}  # whose interfaces these are
_PACKAGES = {  # each name to import, and its distribution
    "flash_attn": "flash-attn",
    "flash_attn_3": "flash-attn-3",
    "flash_attn_interface": "flash-attn-3",
}
_MODULES: dict[str, list[ModuleType]] = {  # each after its parent
    "flash_attn": [flash2],
    "flash_attn.flash_attn_interface": [flash2, passes],
    "flash_attn.bert_padding": [padding],
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": [rotary],
    "flash_attn_3": [],
    "flash_attn_3.flash_attn_interface": [flash3],
    "flash_attn_interface": [flash3],
}


class _Distribution(importlib.metadata.Distribution):
    """Programs ask the metadata whether FlashAttention is there, and how new it is."""

    def __init__(self, name: str) -> None:
        version = _RELEASES[name]
        self._texts = {
            "METADATA": f"Name: {name}\nVersion: {version}\nSummary: provided by attnc\n",
            "top_level.txt": "\n".join(x for x in _PACKAGES if _PACKAGES[x] == name),
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = getattr(context, "name", None)
        for name in _RELEASES:
            if wanted is None or re.sub(r"[-_.]+", "-", wanted).lower() == name:
                yield _Distribution(name)


_FINDER = _Finder()


def _other_than_ours(package: str) -> str | None:
    """Where another module of this name comes from, if there is one."""
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    if spec is None:
        return "sys.modules" if module else None
    if spec.origin == _ORIGIN:
        return None
    return spec.origin or ", ".join(spec.submodule_search_locations or [])


def _module(name: str, sources: list[ModuleType]) -> ModuleType:
    is_package = any(other.startswith(f"{name}.") for other in _MODULES)
    spec = ModuleSpec(name, None, origin=_ORIGIN, is_package=is_package)
    module = importlib.util.module_from_spec(spec)
    for source in reversed(sources):  # the first gives its docstring
        vars(module).update({x: getattr(source, x) for x in ("__doc__", *source.__all__)})
    if name in _PACKAGES:
        vars(module)["__version__"] = _RELEASES[_PACKAGES[name]]
    return module


def provide_flash_attn(*, override: bool = False) -> None:
    """Makes `flash_attn`, `flash_attn_3` and `flash_attn_interface` importable, running attnc.

    It holds for the process. Call it before the imports of the code that needs them.

    Args:
        override: hide an installation of FlashAttention. Code that has imported it keeps it.

    Raises:
        attnc.InvalidArgumentError: if FlashAttention is installed, and `override` isn't set.
    """
    for package in _PACKAGES:
        if (place := _other_than_ours(package)) is None:
            continue
        if not override:
            raise InvalidArgumentError(
                f"{package} is already there, from {place}; pass override=True to hide it"
            )
        for name in [x for x in sys.modules if x.partition(".")[0] == package]:
            del sys.modules[name]
    for name, sources in _MODULES.items():
        module = sys.modules[name] = sys.modules.get(name) or _module(name, sources)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
