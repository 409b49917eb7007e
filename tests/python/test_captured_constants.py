"""A traced function's constants under CUDA graphs, and mods that capture very many things."""

import gc

import pytest
import torch
from attention_checks import assert_rows_near, randn, random_inputs
from torch.nn.attention.flex_attention import create_block_mask
from variant_checks import Work, check_flex, flex_scores, weighted

import attnc
from attnc import _handles
from attnc.torch import flash_attn_func, flex_attention, fuse
from attnc.torch._eager import constants


def sloped(slopes):
    return lambda s, b, h, i, j: s - torch.tensor(slopes, device=s.device)[h] * (i - j).abs()


def forget_and_overwrite(device):
    _handles.forget_kernels()
    constants._recent.clear()
    gc.collect()
    torch.cuda.synchronize()
    for _ in range(40):  # each stream has its own free blocks
        with torch.cuda.stream(torch.cuda.Stream()):
            kept = [torch.full((128,), torch.nan, device=device) for _ in range(8)]
    del kept
    torch.cuda.synchronize()


@pytest.mark.parametrize("captures_first", [False, True])
def test_a_constant_lives_as_long_as_a_graph(cuda, captures_first):
    q, k, v = random_inputs(cuda, 1, 2, 100, 100, 64)
    score_mod = sloped(torch.rand(2).add(captures_first).tolist())
    want = weighted(flex_scores(q, k, score_mod), v)
    if not captures_first:
        flex_attention(q, k, v, score_mod)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex_attention(q, k, v, score_mod)
    assert_rows_near(flex_attention(q, k, v, score_mod), want)  # before any replay
    forget_and_overwrite(cuda)
    graph.replay()
    assert_rows_near(out, want)


def test_first_calls_with_other_tables_can_be_captured(cuda):
    q, k, v = random_inputs(cuda, 1, 2, 256, 256, 64)
    narrow, on_host = torch.arange(256, device=cuda).short() % 3, torch.tensor(0.5)
    blocks = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, 256, 256, cuda)
    calls = [
        lambda: flex_attention(q, k, v, lambda s, b, h, i, j: s * on_host + narrow[j]),
        lambda: flex_attention(q, k, v, block_mask=blocks),
        lambda: flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), score_mod=sloped([3, 4])),
    ]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [call() for call in calls]
    wanted = [call() for call in calls]
    forget_and_overwrite(cuda)
    graph.replay()
    assert all(map(torch.equal, results, wanted))


def test_a_constant_from_inference_mode_trains(device):
    q, k, v = random_inputs(device, 1, 2, 20, 20, 64)
    with torch.inference_mode():
        flex_attention(q, k, v, sloped([0.5, 0.125]))
    check_gradients([q, k, v], [], score_mod=sloped([0.5, 0.125]))


def check_gradients(operands, tables, **mods):
    leaves = [x.requires_grad_() for x in (*operands, *tables)]
    upstream = torch.randn_like(operands[0])
    want = weighted(flex_scores(*operands[:2], **mods), operands[2])
    assert_rows_near((out := flex_attention(*operands, **mods)).detach(), want.detach())
    found = (torch.autograd.grad(x, leaves, upstream.to(x.dtype)) for x in (out, want))
    for got, right in zip(*found, strict=True):
        assert (got - right).float().norm() <= 2e-2 * right.float().norm()


def within(spans):
    def mask(b, h, i, j):
        seen = j <= i
        for first, end in spans:
            seen = seen | ((i >= first) & (i < end) & (j >= first) & (j < end))
        return seen

    return mask


@pytest.mark.parametrize("count", [20, 70])
def test_a_mask_with_many_numbers_trains(device, count):
    spans = [(2 * n, 2 * n + 2) for n in range(count)]
    check_gradients(random_inputs(device, 1, 1, 48, 48, 64), [], mask_mod=within(spans))


def test_fifty_pairs_of_numbers_cost_one_compile(monkeypatch):
    qkv, work = random_inputs("cpu", 1, 1, 24, 24, 16), Work(monkeypatch)
    for width in 2, 5:
        check_flex(*qkv, mask_mod=within([(n, n + width) for n in range(0, 300, 6)]))
    assert (work.traces, work.compiles) == (1, 1)


def test_many_numbers_in_flash_attentions_mod():
    q, k, v = random_inputs("cpu", 1, 1, 24, 24, 16)
    mask = within([(2 * n, 2 * n + 2) for n in range(70)])
    out = flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), mask_mod=mask)
    assert_rows_near(out.transpose(1, 2), weighted(flex_scores(q, k, mask_mod=mask), v))


def summed(tables):
    return lambda s, b, h, i, j: s + sum(table[i % 3, j % 5] for table in tables) / 8


def test_many_tensors():
    qkv = random_inputs("cpu", 1, 1, 12, 12, 16)
    tables = [randn("cpu", 3 + n, 50 + n, dtype=torch.float32) for n in range(70)]
    check_gradients(qkv, tables[:2], score_mod=summed(tables[:40]))
    with pytest.raises(attnc.UnsupportedError, match=r"backward pass needs \d+ tensors.* stack"):
        flex_attention(*qkv, summed([x.requires_grad_() for x in tables[:40]]))
    with pytest.raises(attnc.UnsupportedError, match=r"needs \d+ tensors.* stack"):
        flex_attention(*qkv, summed(tables))


def test_one_tensor_as_all_three_trains_through_a_module():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return (q @ k.mT / 4).softmax(-1) @ v

    x, upstream = randn("cpu", 2, 1, 2, 12, 16)
    exact = x.double().requires_grad_()
    fuse(Layer())(*[x.requires_grad_()] * 3).backward(upstream)
    Layer()(exact, exact, exact).backward(upstream.double())
    assert (x.grad - exact.grad).norm() <= 2e-2 * exact.grad.norm()
