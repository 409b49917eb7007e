"""Each query's best keys, as indices. Inputs are small integers, so scores are exact and tie."""

import math

import pytest
import torch
from variant_checks import Work, exact

import attnc
from attnc.torch import fuse

FP8 = torch.float8_e4m3fn


def integers(*shape, device, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def operands(device, heads=4, queries=21, keys=300, size=32, dtype=torch.bfloat16):
    q, k = (integers(*x, size, device=device, dtype=dtype) for x in ((heads, queries), (keys,)))
    return q, k, integers(heads, queries, 1, device=device, dtype=torch.float32)


def behind(s):
    """How far each key is behind its query. The last query stands at the last key."""
    queries, keys = s.shape[-2:]
    i = torch.arange(keys - queries, keys, device=s.device)
    return i[:, None] - torch.arange(keys, device=s.device)


def summed(q, k, w):
    return ((q @ k.mT).float().relu() * w).sum(-3)


def causal(q, k, w):
    s = summed(q, k, w)
    return s.masked_fill(behind(s) < 0, -math.inf)


def best(s, count, in_order=True):
    """What `topk` gives if the first of equal keys wins, and else is in the order of the keys."""
    indices = s.sort(descending=True, stable=True).indices[..., :count]
    indices = indices if in_order else indices.sort().values
    return s.gather(-1, indices).float(), indices


def check(scores, count, *args, in_order=False, schedule=None):
    fused = fuse(lambda *x: scores(*x).topk(count, sorted=in_order), schedule=schedule)
    values, indices = fused(*args)
    wanted = best(scores(*map(exact, args)), count, in_order)
    torch.testing.assert_close(indices, wanted[1], rtol=0, atol=0)
    torch.testing.assert_close(values.float(), wanted[0], rtol=0, atol=0, equal_nan=True)
    return fused


def test_prefill(device):
    check(causal, 40, *operands(device, heads=64, queries=150, keys=150))


def test_sorted(device):
    check(causal, 70, *operands(device, heads=8), in_order=True)


@pytest.mark.parametrize("heads", [1, 3, 32, 80])
def test_any_number_of_heads(device, heads):
    check(causal, 9, *operands(device, heads, queries=6, keys=140, size=24))


def test_decoding_splits_the_keys_of_fp8_pages(device):
    def scores(q, pool, scales, w, pages, lengths):
        k, scale = (x[pages].flatten(1, 2) for x in (pool, scales))
        s = ((q.float() @ k.float().mT).relu() * w[..., None]).sum(1) * scale
        return s.masked_fill(torch.arange(s.shape[1]).to(lengths) >= lengths[:, None], -math.inf)

    q, pool = (integers(*x, 64, device=device, dtype=FP8) for x in ((2, 16), (40, 64)))
    scales, w = (integers(*x, device=device).float() for x in ((40, 64), (2, 16)))
    pages = torch.randperm(40, device=device).int().view(2, 20)
    lengths = torch.tensor([1203, 20], device=device, dtype=torch.int32)
    fused = check(scores, 33, q, pool, scales.exp2(), w, pages, lengths)
    assert "f8E4M3FN" in fused.graph(q, pool, scales, w, pages, lengths)


def by_einsum(q, k, w):
    s = torch.einsum("hmd,nd->mhn", q, k).to(w.dtype).relu()
    return torch.einsum("mhn,hm->mn", s, w[..., 0])


def by_matmul(q, k, w):
    return (w.permute(1, 2, 0) @ (q.transpose(0, 1) @ k.mT).to(w.dtype).relu())[:, 0]


def in_a_window(q, k, w):
    s = summed(q, k, w)
    return s.masked_fill((behind(s) < 0) | (behind(s) > 20), -math.inf)


def of_each_head(q, k, w):
    return (q @ k.mT).float() * w


def by_groups(q, k, w):
    return summed(q.unflatten(0, (2, 2)), k.unflatten(0, (2, 1, -1)), w.unflatten(0, (2, 2)))


def averaged(q, k, w):
    return (q @ k.mT).float().abs().mean(0) - torch.arange(len(k), device=k.device) % 3


@pytest.mark.parametrize(
    "scores", [by_einsum, by_matmul, in_a_window, of_each_head, by_groups, averaged]
)
def test_spellings(device, scores):
    check(scores, 30, *operands(device, queries=7))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(device, dtype):
    check(causal, 12, *operands(device, queries=5, keys=90, dtype=dtype))


def test_fp8_keys_beside_16_bit_queries(device):
    q, k, w = operands(device)
    check(lambda q, k, w: causal(q, k.to(q.dtype), w), 20, q, k.to(FP8), w)


def test_nan_comes_first_and_equal_keys_in_their_order(device):
    q, k, w = operands(device, queries=3)
    k[[17, 250]] = math.nan
    w[:, 1] = 0
    check(lambda q, k, w: ((q @ k.mT).float() * w).sum(0), 5, q, k, w, in_order=True)


def test_one_trace_serves_every_length(device, monkeypatch):
    def lists(q, k, w):
        values, indices = causal(q, k, w).topk(16, sorted=False)
        return indices.masked_fill(values == -math.inf, -1).int()

    fused, work = fuse(lists), Work(monkeypatch)
    for queries, keys in (40, 40), (33, 131), (35, 17):
        given = operands(device, queries=queries, keys=keys)
        values, indices = best(causal(*map(exact, given)), 16, in_order=False)
        assert torch.equal(fused(*given), indices.masked_fill(values.isinf(), -1).int())
    assert work.traces == 1


def test_a_scatter_keeps_exactly_k_of_equal_keys(device):
    def kept(q, k, v):
        s = q @ k.mT
        return torch.zeros_like(s).scatter(-1, s.topk(7).indices, 1.0) @ v

    q, k, _ = operands(device, heads=2, keys=64)
    v = torch.eye(64, device=device).to(q)
    wanted = torch.zeros(2, 21, 64).to(q).scatter(-1, best(q.double() @ k.double().mT, 7)[1], 1.0)
    assert torch.equal(fuse(kept)(q, k, v), wanted)


def test_attention_to_the_chosen_keys_has_gradients(device):
    def attend(q, kv, lists):
        return (q @ kv[lists].mT / 6).softmax(-1) @ kv[lists]

    def whole(q, kv, *index):
        return attend(q, kv, summed(*index).topk(24).indices)

    index = operands(device, queries=9, keys=80)
    given = [
        torch.randn(*x, 32, device=device).bfloat16().requires_grad_() for x in ((9, 4), (80,))
    ]
    outs = fuse(whole)(*given, *index), fuse(attend)(*given, best(summed(*index), 24)[1])
    assert torch.equal(*outs)
    for got, wanted in zip(*(torch.autograd.grad(x.sum(), given) for x in outs), strict=True):
        torch.testing.assert_close(got, wanted)
        assert got.any()


def test_a_threshold_finds_its_own_key_among_any_floats(device):
    """The selection and the attention multiply apart, and must agree to the last bit."""

    def counted(q, k, v):
        s = q @ k.mT * 0.3
        return (s >= s.topk(5).values[..., -1:]).to(v.dtype) @ v

    for dtype in torch.bfloat16, torch.float32:
        q, k = (torch.randn(2, n, 64, device=device).to(dtype) for n in (40, 200))
        assert (fuse(counted)(q, k, torch.ones_like(k)) == 5).all()


def test_a_bad_page_shows(device):
    def lists(q, pool, w, pages):
        return summed(q, pool[pages].flatten(0, 1), w).topk(4)

    q, k, w = operands(device, queries=2, keys=64)
    k[37] = math.nan
    values, indices = fuse(lists)(q, k.view(4, 16, -1), w, torch.tensor([2, 4], device=device))
    assert values.isnan().all() and indices.tolist() == [[5, *[2**31 - 1] * 3]] * 2


def test_ranges_of_keys_and_the_best_one_alone(device):
    def first(q, k, w, starts, ends):
        j = torch.arange(len(k), device=k.device)
        return summed(q, k, w).masked_fill((j < starts) | (j >= ends), -math.inf)

    starts = torch.arange(21, device=device)[:, None] // 3 * 90
    given = *operands(device, keys=700), starts, starts + torch.randint_like(starts, 150)
    check(first, 20, *given)
    alone = fuse(lambda *x: first(*x).topk(1).indices[:, 0])(*given)
    assert torch.equal(alone, best(first(*given), 1)[1][:, 0])


def test_check_compares_the_chosen_keys():
    fused = fuse(lambda *x: causal(*x).topk(30, sorted=False).indices)
    assert fused.check(*operands("cpu", queries=50, keys=50)) == {"result 0": 0}


REFUSED = {
    "k is 400, outside": lambda q, k, w: summed(q, k, w).topk(400).indices,
    "only the indices of the largest": lambda q, k, w: summed(q, k, w).topk(4, -1, False).indices,
    "returned only whole": lambda q, k, w: summed(q, k, w).topk(4).indices[:, 1:] * w[0],
    "must share their keys": lambda q, k, w: summed(q, q, w).topk(4).indices,
    "no gradient": lambda q, k, w: summed(q, k, w).topk(4).values,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    q, k, w = operands("cpu")
    with pytest.raises(attnc.Error, match=message):
        fuse(REFUSED[message])(q.requires_grad_(message == "no gradient"), k, w)
