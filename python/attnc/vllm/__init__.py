"""attnc as vLLM's attention back end, which `--attention-backend CUSTOM` selects.

vLLM calls `register` in every process of every version, so nothing else is imported until the back
end is chosen.
"""

from importlib.metadata import version
from typing import Any

from attnc._versions import check_vllm


def register() -> None:
    """Takes vLLM's slot for a custom back end, unless another package has it."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # an old vLLM, which must still run on its own back ends
        return
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> Any:
    """`Backend` is the class for the model that is being loaded: vLLM has one slot for all."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_vllm(version("vllm"))
    from vllm.config import get_current_vllm_config_or_none

    from attnc.vllm._latent import LatentBackend
    from attnc.vllm._paged import PagedBackend

    config = get_current_vllm_config_or_none()
    model = config and config.model_config
    if not (model and model.use_mla):
        return PagedBackend
    if getattr(model.hf_text_config, "index_topk", None) is None:
        return LatentBackend
    from attnc.vllm._sparse import SparseBackend

    return SparseBackend
