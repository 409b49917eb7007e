"""What attnc is compared with. A peer that isn't installed is left out."""

import importlib
import os
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple


class Peer(NamedTuple):
    title: str
    module: str
    compiles: bool = False  # at its first call, into a cache on disk


PEERS = {
    "eager": Peer("PyTorch", "torch"),
    "cudnn": Peer("cuDNN", "torch"),
    "flash": Peer("FA2", "torch"),
    "efficient": Peer("memory-efficient", "torch"),
    "flex": Peer("FlexAttention", "torch.nn.attention.flex_attention", compiles=True),
    "fa3": Peer("FA3", "vllm.vllm_flash_attn"),  # vLLM's build, which has no backward pass
    "fa4": Peer("FA4", "flash_attn.cute", compiles=True),
    "flashmla": Peer("FlashMLA", "vllm.third_party.flashmla.flash_mla_interface"),
}


def load(name: str) -> ModuleType:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read at FA4's import
    return importlib.import_module(PEERS[name].module)


def installed(names: Iterable[str], note: Callable[[str], None]) -> list[str]:
    """`note` is told of the others."""
    found = []
    for name in names:
        try:
            load(name)
            found.append(name)
        except Exception as error:  # a build for another PyTorch or CUDA fails in many ways
            note(f"{name} is left out, since {PEERS[name].module} can't be imported: {error}")
    return found
