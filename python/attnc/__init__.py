"""attnc, a compiler for attention.

`compile_graph` and `compile_attention` serve any array library, and `attnc.torch` has the functions
that take PyTorch's tensors.
"""

import importlib
from typing import TYPE_CHECKING

from attnc._errors import (
    Error,
    InvalidArgumentError,
    InvalidGraphError,
    UnavailableError,
    UnsupportedError,
)
from attnc._library import library as _c_api

__version__: str = _c_api.attnc_version().decode()

__all__ = [
    "CompiledGraph",
    "Error",
    "InvalidArgumentError",
    "InvalidGraphError",
    "Parameter",
    "Tuning",
    "UnavailableError",
    "UnsupportedError",
    "compile_attention",
    "compile_graph",
    "counters",
    "load_bundle",
    "never_compile",
    "set_callback",
    "tuning",
]

# Each is imported on first use, so that `import attnc` stays quick.
_MODULES = {
    "CompiledGraph": "_arrays.compiled",
    "Parameter": "_arrays.signature",
    "Tuning": "_tuning",
    "compile_attention": "_arrays.compiling",
    "compile_graph": "_arrays.compiling",
    "counters": "_deployment",
    "load_bundle": "_deployment",
    "never_compile": "_deployment",
    "set_callback": "_deployment",
    "tuning": "_tuning",
}

if TYPE_CHECKING:
    from attnc._arrays.compiled import CompiledGraph
    from attnc._arrays.compiling import compile_attention, compile_graph
    from attnc._arrays.signature import Parameter
    from attnc._deployment import counters, load_bundle, never_compile, set_callback
    from attnc._tuning import Tuning, tuning
else:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
