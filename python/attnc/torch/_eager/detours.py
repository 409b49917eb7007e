"""How a public function hands over a call that it can't run on its own tensors.

Those who take it, `_compile` and `distributed`, call the public functions in turn, and so can't be
imported by them. `attnc.torch` puts the functions of `_routing` here before any can be called.
"""

from collections.abc import Callable, Sequence
from typing import Any

rerouted: Callable[[str, Callable[..., Any], Sequence[Any], dict[str, Any]], Any]
on_dtensors: Callable[[Callable[..., Any], Sequence[Any], dict[str, Any]], Any]
