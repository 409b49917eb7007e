"""Masks of large finite numbers: their blocks are skipped, and every result stays as written."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients

import attnc.torch as at

LENGTH = 400
LEAST = torch.finfo(torch.bfloat16).min
FILLS = pytest.mark.parametrize("fill", [LEAST, -1e9, -65504.0, -math.inf])


def operands(device, queries=LENGTH):
    lengths = queries, LENGTH, LENGTH
    return [torch.randn(1, 2, n, 64, dtype=torch.bfloat16, device=device) for n in lengths]


def causal(device):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=device).tril()


def additive(visible, fill):
    return torch.zeros(visible.shape, device=visible.device).masked_fill(~visible, fill)


def by_table(q, k, v, mask):
    return at.scaled_dot_product_attention(q, k, v, mask)


def by_formula(fill):
    def attend(q, k, v):
        i, j = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        hidden = j > i[:, None] + (k.shape[2] - q.shape[2])
        return (q @ k.mT / 8).masked_fill(hidden, fill).softmax(-1) @ v

    return attend


def in_float32(q, k, v, mask):
    """A score beside -1e9 keeps none of its bits, as in the kernel."""
    return (q.float() @ k.float().mT / 8 + mask).softmax(-1) @ v.float()


def assert_close(got, want):
    torch.testing.assert_close(got.float(), want.float(), atol=0.03, rtol=0.03)


@FILLS
@pytest.mark.parametrize("way", ["table", "formula"])
def test_blocks_with_no_weight_are_skipped(device, way, fill):
    q, k, v = operands(device)
    mask = additive(causal(device), fill)
    want = in_float32(q, k, v, mask)
    v[:, :, 384:] = math.nan  # which a weight of zero would still pass on
    got = by_table(q, k, v, mask) if way == "table" else at.fuse(by_formula(fill))(q, k, v)
    assert_close(got[:, :, :256], want[:, :, :256])


@FILLS
def test_the_backward_pass_skips_them_too(device, fill):
    q, k, v = operands(device)
    mask = additive(causal(device), fill)
    check_gradients(by_table, F.scaled_dot_product_attention, q, k, v, mask, of=[0, 1, 2])
    upstream = torch.randn_like(q)
    upstream[:, :, :64] = math.nan
    (dv,) = torch.autograd.grad(by_table(q, k, v.requires_grad_(), mask), v, upstream)
    assert dv[:, :, 256:].isfinite().all() and dv[:, :, :64].isnan().all()


@pytest.mark.parametrize("fill", [LEAST, -1e9])
def test_a_wholly_hidden_row_weighs_all_keys(device, fill):
    q, k, v = operands(device)
    visible = causal(device)
    visible[:, :30] = False
    got = by_table(q, k, v, additive(visible, fill))
    assert_close(got[:, :, :30], v.float().mean(2, keepdim=True).expand(-1, -1, 30, -1))
    assert_close(got, in_float32(q, k, v, additive(visible, fill)))


def test_rows_before_the_first_key_weigh_all_keys(device):
    q, k, v = operands(device, LENGTH + 100)
    got = at.fuse(by_formula(LEAST))(q, k, v)
    assert_close(got, by_formula(LEAST)(q.float(), k.float(), v.float()))


def test_masks_that_add_up_hide_by_their_sum(device):
    q, k, v = operands(device)
    padded = torch.arange(LENGTH, device=device).expand(LENGTH, -1) >= 150
    mask = additive(causal(device), -1e9) + additive(padded, -1e9)
    assert_close(by_table(q, k, v, mask), in_float32(q, k, v, mask))


@pytest.mark.parametrize("sign", [1, -1], ids=["a hidden key", "the visible keys"])
def test_scores_that_outweigh_the_mask_count(device, sign):
    q, k, v = operands(device)
    q[..., 0], k[..., 0] = 1024, 0
    k[:, :, 399 if sign > 0 else slice(399), 0] = sign * 1024
    mask = additive(causal(device), -65504.0)
    assert_close(by_table(q, k, v, mask), v[:, :, 399:].expand_as(v))


def test_a_nan_in_the_mask_or_a_hidden_key_shows(device):
    q, k, v = operands(device)
    mask = additive(causal(device), LEAST)
    mask[5, 390] = math.nan
    rows = by_table(q, k, v, mask).isnan().any(-1)
    assert rows[..., 5].all() and rows.sum() == 2
    k[0, 1, 390] = math.nan
    assert by_table(q, k, v, additive(causal(device), LEAST))[0, 1].isnan().all()


def test_a_buffer_of_ones_and_zeros_is_a_mask(device):
    def attend(q, k, v, buffer):
        return (q @ k.mT / 8).masked_fill(buffer == 0, -math.inf).softmax(-1) @ v

    q, k, v = operands(device)
    want = in_float32(q, k, v, additive(causal(device), -math.inf))
    v[:, :, 384:] = math.nan
    got = at.fuse(attend)(q, k, v, causal(device).float())
    assert_close(got[:, :, :256], want[:, :, :256])


@pytest.mark.parametrize("schedule", [None, "splits=4"])
@pytest.mark.parametrize("fill", [-1e9, -1e6])
def test_a_sink_as_low_as_the_fill_is_one_more_key(device, fill, schedule):
    def attend(q, k, v, sink):
        hidden = torch.arange(q.shape[2], device=q.device)[:, None] < 3
        s = (q @ k.mT / 8).to(sink.dtype).masked_fill(hidden, fill)
        weights = torch.cat((s, sink.expand(*s.shape[:3], 1)), -1).softmax(-1)
        return weights[..., :-1].to(v.dtype) @ v

    q, k, v = operands(device, 20)
    v, sink = v + 4, torch.tensor([fill], device=device)
    got = at.fuse(attend, schedule=schedule)(q, k, v, sink)
    assert_close(got, attend(q.float(), k.float(), v.float(), sink))
    check_gradients(at.fuse(attend), attend, q, k, v - 4, sink, of=[2, 3])
