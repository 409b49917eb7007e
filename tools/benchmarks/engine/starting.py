"""Starts vLLM in this process, with no use of the network. The tests of the back end do so too."""

import tempfile
from pathlib import Path
from typing import Any

# To be set before vLLM is imported.
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def start_engine(model: Path, **options: Any) -> Any:
    """A `vllm.LLM` that takes and gives token ids. It keeps a file in the model's folder."""
    from vllm import LLM
    from vllm.model_executor.models import registry
    from vllm.v1.executor import uniproc_executor
    from vllm.v1.worker import gpu_worker

    # Workers meet through a file, since a TCP store would listen on every interface.
    store = Path(tempfile.mkdtemp(dir=model)) / "store"
    uniproc_executor.get_distributed_init_method = lambda *_: store.as_uri()
    # These two would only slow the start: a process to inspect the model, and others' kernels.
    registry._run_in_subprocess = lambda inspect: inspect()
    gpu_worker.kernel_warmup = lambda *_, **__: None
    return LLM(str(model), **{"dtype": "bfloat16", "skip_tokenizer_init": True} | options)
