"""Results against float64. Most tests share a few kernels, since each takes a second to compile."""

import math

import pytest
import torch
from attention_checks import check, randn, random_inputs, sdpa

LENGTHS = [(65, 65), (127, 129), (257, 65), (128, 256), (70, 700)]


@pytest.mark.parametrize("is_causal", [False, True])
def test_uneven_lengths(device, is_causal):
    for queries, keys in LENGTHS:
        check(*random_inputs(device, 2, 3, queries, keys, 64), is_causal=is_causal)


def test_few_queries_and_keys(device):
    for queries, keys in (1, 1), (1, 64), (17, 3), (64, 33):
        check(*random_inputs(device, 2, 3, queries, keys, 64), is_causal=True)


@pytest.mark.parametrize(
    ("size", "value_size"), [(8, 8), (33, 33), (100, 72), (192, 128), (256, 256), (512, 512)]
)
def test_head_sizes(device, size, value_size):
    q, k, v = (randn(device, 1, 2, 150, n, dtype=torch.float16) for n in (size, size, value_size))
    check(q, k, v, is_causal=size % 3 == 0, return_lse=True)


def test_grouped_heads_with_keys_and_values_grouped_differently(device):
    q, k, v = (randn(device, 2, heads, 130, 64) for heads in (12, 4, 6))
    check(q, k, v, is_causal=True, enable_gqa=True)


def test_one_key_head_for_a_few_queries(device):
    q, k, v = randn(device, 2, 7, 3, 128), *(randn(device, 2, 1, 700, 128) for _ in "kv")
    check(q, k, v, enable_gqa=True, return_lse=True)


def test_slices_of_one_projection(device):
    check(*randn(device, 2, 200, 3, 4, 64).permute(2, 0, 3, 1, 4))


def test_misaligned_transposed_and_broadcast_views(device):
    plain = random_inputs(device, 2, 2, 90, 90, 64)
    views = [
        randn(device, 2, 2, 90, 65)[..., 1:],
        randn(device, 2, 2, 90, 72)[..., 4:68],
        randn(device, 2, 2, 64, 90).mT,
        randn(device, 2, 2, 90, 128)[..., ::2],
        randn(device, 1, 1, 90, 64).expand(2, 2, 90, 64),
        randn(device, 2, 2, 1, 64).expand(2, 2, 90, 64),
    ]
    for view in views:
        for n in range(3):
            check(*plain[:n], view, *plain[n + 1 :])


def test_same_strides_at_another_alignment(device):
    _, k, v = random_inputs(device, 1, 2, 90, 90, 64)
    wide = randn(device, 1, 2, 90, 72)
    for start in 0, 1, 8:
        check(wide[..., start : start + 64], k, v)


def test_nan_beside_the_views_never_reaches_the_result(device):
    padded = torch.full((3, 1, 2, 256, 48), math.nan, dtype=torch.bfloat16, device=device)
    q, k, v = padded[..., :131, :36].normal_()
    check(q, k, v)


def test_empty_tensors(device):
    for shape in (0, 2, 90), (2, 0, 90), (1, 2, 0):
        q, k, v = random_inputs(device, *shape, 64 if shape[2] == 0 else 90, 64)
        assert sdpa(q, k, v, is_causal=True).shape == q.shape


def test_no_keys_give_zeros_and_minus_infinity(device):
    out, lse = sdpa(*random_inputs(device, 1, 2, 5, 0, 64), return_lse=True)
    assert out.shape == (1, 2, 5, 64)
    assert (out == 0).all() and (lse == -math.inf).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_logits(device, sign):
    q = torch.full((1, 1, 130, 64), 133120.0, dtype=torch.bfloat16, device=device)
    check(q, sign * q, randn(device, 1, 1, 130, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])
def test_row_maxima_that_rise_or_fall_all_the_way(device, dtype):
    q, _, v = random_inputs(device, 1, 1, 130, 1000, 128, dtype)
    for first, last in (-8, 8), (8, -8), (-1, 1), (0, 200):
        ramp = torch.linspace(first, last, 1000, device=device).to(dtype)
        check(q.abs(), ramp[:, None].repeat(1, 1, 1, 128), v, return_lse=True)


@pytest.mark.parametrize("scale", [1.0, 1e-6, 0.0, -0.2])
def test_scales(device, scale):
    check(*random_inputs(device, 1, 2, 140, 140, 64), scale=scale, is_causal=True)


def test_schedule_override(device):
    check(*random_inputs(device, 1, 2, 200, 200, 64), schedule="blockN=64")


@pytest.mark.parametrize(("size", "is_causal"), [(64, False), (128, True), (256, True)])
def test_long_sequences_with_more_tiles_than_processors(cuda, size, is_causal):
    check(*random_inputs(cuda, 2, 9, 2113, 2500, size), is_causal=is_causal)


def test_more_heads_than_a_grid_dimension(cuda):
    check(*random_inputs(cuda, 1, 65536 + 8, 10, 10, 64), is_causal=True)


def test_offsets_past_32_bits(cuda):
    pool = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=cuda)
    x = pool.as_strided((2, 1, 100, 64), (2**31 + 64, 0, 64, 1))
    x.copy_(randn(cuda, 2, 1, 100, 64))
    check(x, x, x)


@pytest.mark.parametrize("size", [64, 256, 512])
def test_head_sizes_in_the_least_shared_memory(small_gpu, size):
    check(*random_inputs(small_gpu, 1, 3, 300, 333, size), is_causal=True, return_lse=True)


def test_every_other_target(other_gpu):
    q, k, v = (randn(other_gpu, 1, heads, 2100, 128) for heads in (4, 1, 1))
    check(q, k, v, is_causal=True, enable_gqa=True)
