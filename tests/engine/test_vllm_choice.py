"""When vLLM takes attnc's back end, and when it is told why not."""

import pytest
import torch
import transformers as hf
from engine_checks import CONFIGS, GROUPED, build

import attnc


@pytest.mark.parametrize(
    ("size", "options", "reason"),
    [
        (36, {}, "head_size not supported"),
        (40, {"kv_cache_dtype": "fp8"}, "a multiple of 16"),
        (64, {"kv_cache_dtype": "float16"}, "must have the model's type|is incompatible"),
        (64, {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
    ],
)
def test_what_it_cannot_serve_is_declined(start, size, options, reason):
    with pytest.raises(ValueError, match=reason):
        start(build(hf.LlamaConfig(**GROUPED | {"head_dim": size})), **options)


def test_other_kinds_of_attention_are_declined():
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from attnc.vllm import Backend

    def reasons(capability=(9, 0), **changes):
        asked = AttentionSelectorConfig(64, torch.bfloat16, "auto", 16)._replace(**changes)
        card = DeviceCapability(*capability)
        return ", ".join(Backend.validate_configuration(device_capability=card, **asked._asdict()))

    assert not reasons()
    assert "compute capability" in reasons((7, 5))
    assert "dtype" in reasons(dtype=torch.float32)
    assert "encoder_decoder" in reasons(attn_type="encoder_decoder")
    assert "KV connector" in reasons(use_kv_connector=True)
    assert "multimodal" in reasons(use_mm_prefix=True)
    assert "sparse" in reasons(use_sparse=True)
    assert "per-head" in reasons(use_per_head_quant_scales=True)


def test_another_packages_custom_back_end_keeps_its_place(monkeypatch):
    from vllm.v1.attention.backends import registry

    from attnc.vllm import register

    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "another.Backend")
    register()
    assert custom.get_path() == "another.Backend"


def test_another_release_is_refused_by_name(start, monkeypatch):
    monkeypatch.setattr("attnc.vllm.version", lambda name: "0.30.1")
    with pytest.raises(attnc.UnsupportedError, match=r"vLLM 0\.26 or 0\.36, and this is 0\.30\.1"):
        start(build(CONFIGS["plain"]()))
