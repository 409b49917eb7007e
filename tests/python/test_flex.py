"""flex_attention, its block masks, and attn_mask."""

import math

import pytest
import torch
from attention_checks import assert_rows_near, randn, random_inputs
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from variant_checks import check_flex, flex_scores, weighted

import attnc
from attnc.torch import flex_attention
from attnc.torch import scaled_dot_product_attention as sdpa


def causal(b, h, i, j):
    return j <= i


MASKS = {
    "floor division of negatives": lambda b, h, i, j: (j - i) // 7 % 3 == 1,
    "negative divisor": lambda b, h, i, j: (i - j) % -5 + (i + 3) // -40 > -4,
    "truncation": lambda b, h, i, j: torch.div(j - i, 9, rounding_mode="trunc").fmod(2) >= 0,
    "past 32 bits": lambda b, h, i, j: (i * 1103515245 + j * 2654435761 + h) % 11 < 4,
    "wraps at 32 bits": lambda b, h, i, j: i.int() * 1103515245 + j.int() * 96544357 > 0,
    "true division": lambda b, h, i, j: j / 4 <= i / 3 + 0.01,
    "whole quotients": lambda b, h, i, j: ((i + j) / 41).floor() % 2 == 0,
    "booleans as numbers": lambda b, h, i, j: (j < i) * 2 + (b == h) + (j % 2 == 0) >= 2,
    "bits": lambda b, h, i, j: ((i ^ j) >> 3 | (~j & 1) << 2) < 5,
    "nothing visible in some rows": lambda b, h, i, j: (i > 20) & ~(j > i),
    "constant": lambda b, h, i, j: b.new_ones((), dtype=torch.bool),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_has_pythons_meaning(name):
    check_flex(*random_inputs("cpu", 2, 2, 90, 130, 16), mask_mod=MASKS[name])


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: j - i < 2.5,
        lambda b, h, i, j: i - j >= -3.0,
        lambda b, h, i, j: i - j > -3.5,
        lambda b, h, i, j: (i - j).float().abs() <= 4.0,
    ],
)
def test_a_fractional_bound_hides_tiles(mask_mod):
    q, k, v = random_inputs("cpu", 1, 1, 40, 1024, 16)
    want = check_flex(q, k, v, mask_mod=mask_mod)
    k[:, :, 512:] = v[:, :, 512:] = math.nan
    assert torch.equal(flex_attention(q, k, v, mask_mod=mask_mod), want)


@pytest.mark.parametrize(
    "name",
    [
        "sigmoid",
        "tanh",
        "relu",
        "abs",
        "sin",
        "cos",
        "erf",
        "neg",
        "floor",
        "ceil",
        "round",
        "trunc",
        "sign",
        "expm1",
        "square",
        "gelu",
        "silu",
        "softplus",
        "elu",
        "leaky_relu",
        "mish",
        "logsigmoid",
        "hardtanh",
        "softsign",
    ],
)
def test_function_of_the_score(name):
    function = getattr(torch, name, None) or getattr(torch.nn.functional, name)
    q, k, v = random_inputs("cpu", 1, 1, 20, 30, 16)
    check_flex(q, k, v, score_mod=lambda s, b, h, i, j: function(s), scale=0.125)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int64, torch.int8])
def test_negative_index_counts_from_the_end(dtype):
    table = (2 * torch.randn(2, 99)).to(dtype)
    q, k, v = random_inputs("cpu", 1, 2, 50, 50, 16)
    check_flex(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, j - i] - table[-1][i])


def test_grouped_heads_and_statistics(device):
    q = randn(device, 2, 150, 4, 64).transpose(1, 2)
    k, v = randn(device, 2, 2, 2, 200, 64)
    mods = {"score_mod": lambda s, b, h, i, j: s + h * (j - i) / 64, "mask_mod": causal}
    if torch.__version__ < "2.9":
        pytest.skip("needs PyTorch 2.9")
    request = torch.nn.attention.flex_attention.AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(q, k, v, enable_gqa=True, return_aux=request, **mods)
    s = flex_scores(q, k, **mods)
    assert_rows_near(out, weighted(s, v))
    assert out.stride() == q.stride()
    for got, want in (aux.lse, s.logsumexp(-1)), (aux.max_scores, s.amax(-1)):
        torch.testing.assert_close(got, want.float(), rtol=1e-4, atol=3e-3)


@pytest.mark.parametrize("queries, keys", [(1, 1), (1, 70), (70, 1), (0, 5), (5, 0)])
def test_short_lengths(queries, keys):
    q, k, v = random_inputs("cpu", 1, 2, queries, keys, 16)
    out, lse = flex_attention(
        q, k[:, :1], v[:, :1], enable_gqa=True, return_lse=True, mask_mod=causal
    )
    s = flex_scores(q, k[:, :1]).masked_fill(torch.ones(queries, keys).triu(1) > 0, -math.inf)
    assert_rows_near(out, weighted(s, v[:, :1]))
    torch.testing.assert_close(lse, s.logsumexp(-1).float(), rtol=1e-4, atol=3e-3)


def test_created_block_mask():
    def mask(b, h, i, j):
        return (j <= i) & (i - j < 100 * (b + 1))

    q, k, v = random_inputs("cpu", 2, 2, 300, 280, 16)
    blocks = create_block_mask(mask, 2, None, 300, 280, "cpu", BLOCK_SIZE=(32, 64))
    assert_rows_near(
        flex_attention(q, k, v, None, blocks), weighted(flex_scores(q, k, None, mask), v)
    )


def test_block_lists_outrank_the_mask_mod(device):
    def ints(*rows):
        return torch.tensor(rows, dtype=torch.int32, device=device)[None, None]

    def odd(b, h, i, j):
        return j % 2 == 1

    partial, full = ints([2, 0, 0], [1, 2, 0]), ints([0, 1, 1], [1, 1, 1])
    blocks = BlockMask.from_kv_blocks(ints(1, 2), partial, ints(1, 0), full, mask_mod=odd)
    q, k, v = random_inputs(device, 2, 2, 256, 384, 64)
    for states in [[2, 0, 1], [0, 1, 1]], [[0, 2, 1], [0, 1, 1]]:
        state = ints(*states).repeat_interleave(128, -1).repeat_interleave(128, -2)
        visible = state + torch.arange(384, device=device) % 2 >= 2
        s = flex_scores(q, k).masked_fill(~visible, -math.inf)
        assert_rows_near(flex_attention(q, k, v, block_mask=blocks), weighted(s, v))
        full[..., 0, 0] = 1


def test_kernel_options_reach_the_schedule():
    q, k, v = random_inputs("cpu", 1, 1, 100, 100, 64)
    out = flex_attention(q, k, v, kernel_options={"BLOCK_N": 64, "ROWS_GUARANTEED_SAFE": True})
    assert_rows_near(out, weighted(flex_scores(q, k), v))
    with pytest.raises(attnc.Error, match="blockN"):
        flex_attention(q, k, v, kernel_options={"BLOCK_N": 7})
    tuned = flex_attention(q, k, v, kernel_options={"num_warps": 4, "bwd_BLOCK_M1": 32})
    assert tuned.equal(flex_attention(q, k, v))
    with pytest.raises(attnc.UnsupportedError, match="'num_wraps'"):
        flex_attention(q, k, v, kernel_options={"num_wraps": 4})


def check_attn_mask(q, k, v, mask, **options):
    bias = torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask
    s = q.double() @ k.double().mT / math.sqrt(q.shape[-1]) + bias
    assert_rows_near(sdpa(q, k, v, mask, **options), s.softmax(-1).nan_to_num() @ v.double())


@pytest.mark.parametrize("shape", [(70,), (50, 1), (50, 70), (2, 1, 1, 70), (3, 50, 70), ()])
@pytest.mark.parametrize("additive", [False, True])
def test_attn_mask_broadcasts(shape, additive):
    mask = torch.randn(shape) if additive else torch.rand(shape) < 0.7
    q, k, v = random_inputs("cpu", 2, 3, 50, 70, 16)
    check_attn_mask(q, k, v, mask)
    check_attn_mask(q, k, v, mask.expand(2, 3, 50, 70))


@pytest.mark.parametrize("additive", [False, True])
def test_attn_mask_in_each_family(device, additive):
    mask = randn(device, 2, 1, 150, 333)
    mask[..., 130:260] = -math.inf
    check_attn_mask(*random_inputs(device, 2, 3, 150, 333, 64), mask if additive else mask > 0)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)])
def test_attn_mask_at_other_ranks(leading):
    q, k, v = (randn("cpu", *leading, n, 16) for n in (20, 30, 30))
    check_attn_mask(q, k, v, torch.rand(*leading, 20, 30) < 0.5)


def test_causal_bias_as_attn_mask():
    for queries, keys in (5, 9), (7, 20):
        q, k, v = random_inputs("cpu", 2, 2, queries, keys, 16)
        for make, diagonal in (causal_upper_left, 0), (causal_lower_right, keys - queries):
            hidden = torch.ones(queries, keys, dtype=torch.bool).triu(diagonal + 1)
            want = weighted(flex_scores(q, k).masked_fill(hidden, -math.inf), v)
            assert_rows_near(sdpa(q, k, v, make(queries, keys)), want)


def test_mods_that_leave_nothing_of_the_score():
    q, k, v = random_inputs("cpu", 2, 2, 1, 9, 16)
    assert not flex_attention(q, k, v, mask_mod=lambda b, h, i, j: i >= 4).any()
    check_flex(q, k, v, score_mod=lambda s, b, h, i, j: (i - j).to(s.dtype) / 4)


def test_under_torch_compile():
    q, k, v = random_inputs("cpu", 1, 2, 20, 20, 16)
    blocks = create_block_mask(causal, 1, 1, 20, 20, "cpu")
    got = torch.compile(flex_attention, backend="eager")(q, k, v, block_mask=blocks)
    assert_rows_near(got, weighted(flex_scores(q, k, mask_mod=causal), v))
