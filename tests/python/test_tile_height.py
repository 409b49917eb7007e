"""A launch with few work items makes them lower, and its other consumers stand by."""

import pytest
import torch
from attention_checks import assert_rows_near, randn, random_inputs
from serving_checks import offsets
from variant_checks import exact

import attnc.torch as at

SDPA = torch.nn.functional.scaled_dot_product_attention


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "causal"),
    [(1, 450, 1500, False), (1, 1100, 1100, True), (44, 330, 1100, False), (2, 200, 64, False)],
    ids=["one band", "one band, causal", "two bands", "all bands"],
)
def test_dense(cuda, heads, queries, keys, causal):
    inputs = random_inputs(cuda, 1, heads, queries, keys, 16)
    got = at.scaled_dot_product_attention(*inputs, is_causal=causal, schedule="blockM=256")
    assert_rows_near(got, SDPA(*map(exact, inputs), is_causal=causal))


@pytest.mark.parametrize("causal", [False, True])
def test_one_long_sequence_among_short_ones(cuda, causal):
    lengths = [5, 1300, 0, 64, 65, 130]
    q, k, v = (randn(cuda, sum(lengths), 1, 32) for _ in "qkv")
    starts = offsets(cuda, lengths)
    out = at.flash_attn_varlen_func(q, k, v, starts, starts, 1300, 1300, causal=causal)
    for got, *own in zip(
        *(x.transpose(0, 1).split(lengths, 1) for x in (out, q, k, v)), strict=True
    ):
        if got.numel():
            assert_rows_near(got, SDPA(*map(exact, own), is_causal=causal))
