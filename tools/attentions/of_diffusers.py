"""The attention blocks of diffusers, and its `Attention` with each processor."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
from diffusers.models.attention_processor import Attention

from attentions.guessing import HEADS, WIDTH, constructions, runnable
from attentions.layers import Build, Layer
from attentions.sources import attention_classes

_OWN_HARDWARE = "XFormers", "XLA", "NPU", "Flax"
_JOINT = {"added_kv_proj_dim": WIDTH, "context_pre_only": False, "norm_num_groups": 4}


def _switched(make: Callable[[], Any], processor: Any) -> Any:
    block = make()
    block.set_processor(next(constructions(processor))())
    return block


def _with_processor(module: Any, processor: Any) -> Iterator[Callable[[], Any]]:
    """In a block that lists it, or else in the common one."""
    for kind in filter(inspect.isclass, vars(module).values()):
        if processor in getattr(kind, "_available_processors", ()):
            yield from (functools.partial(_switched, x, processor) for x in constructions(kind))

    def common(make: Callable[[], Any], settings: dict[str, Any]) -> Any:
        block = Attention(WIDTH, heads=HEADS, dim_head=WIDTH // HEADS, processor=make(), **settings)
        if "Fused" in processor.__name__:
            block.fuse_projections()
        return block

    for settings in {}, _JOINT, _JOINT | {"qk_norm": "rms_norm"}:
        yield functools.partial(common, next(constructions(processor)), settings)


def _build(path: str, name: str) -> Layer:
    diffusers.logging.set_verbosity_error()
    module = importlib.import_module(path)
    kind = getattr(module, name)
    ways = _with_processor(module, kind) if "Processor" in name else constructions(kind)
    return runnable(ways, ("encoder_hidden_states",))


def layers() -> dict[str, Build]:
    root = Path(diffusers.__file__).parent
    distinct: dict[str, tuple[str, Build]] = {}  # by their code
    for path in sorted(root.glob("models/**/*.py")):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        for name, code in attention_classes(path):
            if not any(x in name for x in _OWN_HARDWARE):
                build = functools.partial(_build, module, name)
                distinct.setdefault(code, (f"{path.stem}.{name}", build))
    return dict(distinct.values())
