"""timm's attention blocks, as they are written out without PyTorch's own attention."""

import functools
import importlib
from pathlib import Path

import timm

from attentions.guessing import constructions, runnable
from attentions.layers import Build, Layer
from attentions.sources import attention_classes


def _build(module: str, name: str) -> Layer:
    timm.layers.set_fused_attn(False)
    return runnable(constructions(getattr(importlib.import_module(module), name)))


def layers() -> dict[str, Build]:
    root = Path(timm.__file__).parent
    distinct: dict[str, tuple[str, Build]] = {}  # by their code
    for path in sorted(root.glob("*/*.py")):
        for name, code in attention_classes(path):
            build = functools.partial(_build, f"timm.{path.parent.name}.{path.stem}", name)
            distinct.setdefault(code, (f"{path.stem}.{name}", build))
    return dict(distinct.values())
