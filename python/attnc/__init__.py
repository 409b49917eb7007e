"""attnc, a compiler for attention. `attnc.torch` has the functions that take PyTorch's tensors."""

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
    "Error",
    "InvalidArgumentError",
    "InvalidGraphError",
    "UnavailableError",
    "UnsupportedError",
]
