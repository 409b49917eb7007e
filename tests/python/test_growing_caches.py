"""A new key length reuses the checks of an earlier call, and gives a fresh call's results."""

import pytest
import torch
from attention_checks import randn

import attnc
import attnc.torch as at
from attnc.torch._eager import calls, launcher


def padded(q, k, v):
    keep = torch.arange(k.shape[1], device=k.device) % 3 > 0
    return at.flash_attn_with_kvcache(q, k, v, mask_mod=lambda b, h, i, j: keep[j])


STEPS = {
    "sdpa": lambda *qkv: at.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in qkv), enable_gqa=True
    ),
    "flash": lambda q, k, v: at.flash_attn_func(q, k, v, causal=True),
    "length": lambda q, k, v: at.flash_attn_with_kvcache(q, k, v, cache_seqlens=k.shape[1] - 5),
    "padded": padded,
}


@pytest.mark.parametrize("step", STEPS)
def test_later_lengths_are_derived_from_the_first(device, step, monkeypatch):
    q = randn(device, 2, 1, 4, 64)
    caches = [randn(device, 2, 2, 2, length, 64).transpose(2, 3) for length in (70, 71, 200)]
    made, make = [], launcher.Call
    monkeypatch.setattr(launcher, "Call", lambda *args: made.append(1) or make(*args))
    results = [STEPS[step](q, *cache) for cache in caches]
    assert len(made) == 1
    for cache, result in zip(caches, results, strict=True):
        calls.forget()
        assert STEPS[step](q, *cache).equal(result)


def test_a_derived_call_is_still_checked():
    q, k = randn("cpu", 1, 1, 2, 32), randn("cpu", 1, 9, 2, 32)
    at.flash_attn_with_kvcache(q, k, k, cache_seqlens=9)
    with pytest.raises(attnc.InvalidArgumentError, match="check cache_seqlens"):
        at.flash_attn_with_kvcache(q, k, k, cache_seqlens=10)


@pytest.mark.parametrize(
    ("name", "count"),
    [("flash_attn_func", 3), ("flash_attn_with_kvcache", 3), ("flash_attn_kvpacked_func", 2)],
)
def test_an_unknown_keyword_names_the_function(name, count):
    with pytest.raises(TypeError, match=rf"{name}\(\) got an unexpected keyword argument 'casual'"):
        getattr(at, name)(*[randn("cpu", 1, 1, 2, 32)] * count, casual=True)
