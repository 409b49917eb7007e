"""The model and the requests, and their tiny forms for a test on the CPU."""

import random
from typing import Any, NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class Workload(NamedTuple):
    """Each of `clients` sends its next request when its last has ended. Ranges are in tokens."""

    requests: int
    clients: int
    prompts: tuple[int, int]
    answers: tuple[int, int]

    def draw(self, seed: int, vocabulary: int) -> list[Request]:
        rng = random.Random(seed)
        return [
            Request(
                rng.choices(range(vocabulary), k=rng.randint(*self.prompts)),
                rng.randint(*self.answers),
            )
            for _ in range(self.requests)
        ]


class Setup(NamedTuple):
    sizes: dict[str, int]
    engine: dict[str, Any]
    workloads: dict[str, Workload]

    def model(self, layers: int) -> dict[str, Any]:
        """Its config.json."""
        return self.sizes | {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": layers,
            "max_position_embeddings": self.engine["max_model_len"],
            "rope_theta": 5e5,
            "rms_norm_eps": 1e-5,
        }


def _sizes(hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


_GRAPHS = [1, 2, 4, 8, 16, 32, 48, 64, 128, 192, 256, 384, 512]

LLAMA_3_8B = Setup(
    _sizes(4096, 14336, 32, 8, 128256),
    {
        "max_model_len": 32768 + 128,
        "max_num_batched_tokens": 8192,
        "max_num_seqs": 64,
        "num_gpu_blocks_override": 20_000,  # enough for every client's longest request
        "kv_cache_memory_bytes": 8 << 30,  # which skips the search for the largest cache
        "compilation_config": {"cudagraph_capture_sizes": _GRAPHS},
    },
    {
        "short chats": Workload(192, 64, prompts=(32, 256), answers=(32, 160)),
        "long prompts": Workload(12, 8, prompts=(8192, 32768), answers=(16, 48)),
    },
)
TINY = Setup(
    _sizes(128, 128, 4, 2, 128),
    {
        "max_model_len": 256,
        "max_num_batched_tokens": 96,
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 8 << 20,
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    },
    {
        "short chats": Workload(3, 2, prompts=(2, 8), answers=(2, 3)),
        "long prompts": Workload(2, 2, prompts=(100, 120), answers=(2, 3)),
    },
)
