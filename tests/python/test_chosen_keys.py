"""Keys that each query picks by a list are gathered as the kernel reads them, and never copied."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnc
import attnc.torch as at


def attend(q, keys, values, hidden):
    scores = (q @ keys.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
    return weights.to(q.dtype) @ values


def latent(q, kv, lists):
    rows = kv[lists.clamp(min=0)]
    return attend(q, rows, rows[..., : kv.shape[-1] // 9 * 8], lists[:, None] < 0)


def keys_as_values(q, kv, lists):
    rows = kv[lists]
    return attend(q, rows, rows, lists[:, None] < 0)


def unmasked(q, k, v, lists):
    return (q @ k[lists].mT / 6).softmax(-1) @ v[lists]


def by_kv_head(q, k, v, lists):
    """q is [batch, heads, queries, size], and lists [batch, KV heads, queries, count]."""
    batch, heads = torch.arange(len(k)), torch.arange(k.shape[1])
    at_ = batch[:, None, None, None], heads[:, None, None], lists.clamp(min=0)
    keys, values, own = (
        x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k[at_], v[at_], lists)
    )
    return attend(q[..., None, :], keys, values, own[..., None, :] < 0)[..., 0, :]


def by_einsum(q, kv, lists):
    """q is [batch, queries, heads, size]."""
    rows = kv.gather(
        1, lists.clamp(min=0).long().flatten(1)[..., None].expand(-1, -1, kv.shape[-1])
    )
    rows = rows.unflatten(1, lists.shape[1:])
    scores = 30 * torch.tanh(torch.einsum("bmhd,bmkd->bhmk", q, rows) / 200)
    weights = scores.masked_fill(lists[:, None] < 0, -math.inf).softmax(-1)
    return torch.einsum("bhmk,bmkd->bmhd", weights, rows)


def blocks(q, k, v, lists):
    keys, values = (x.unflatten(0, (-1, 16))[lists.clamp(min=0)].flatten(1, 2) for x in (k, v))
    positions = (16 * lists[..., None] + torch.arange(16)).flatten(1)
    hidden = (positions < 0) | (positions > 40 + torch.arange(len(q))[:, None])
    return attend(q, keys, values, hidden[:, None])


def paged(q, pool, pages, lists):
    own = lists.clamp(min=0)
    rows = pool[pages[own // 8], own % 8]
    return attend(q, rows, rows, lists[:, None] < 0)


def worked_on_first(q, k, v, lists):
    own = lists.clamp(min=0)
    return attend(q, F.normalize(k[own], dim=-1) * 4, (v * v.sigmoid())[own], lists[:, None] < 0)


def normed_after(q, k, v, weight, lists):
    keys = F.rms_norm(k[lists], weight.shape, weight, 1e-5)
    return (q @ keys.mT / 6).softmax(-1) @ F.normalize(v[lists].tanh(), dim=-1)


def scaled_and_biased(q, k, scales, bias, lists):
    rows = k[lists] * scales[lists]
    return (q @ rows.mT / 6 + bias[lists][:, None]).softmax(-1) @ rows


def with_first_and_own(q, k, lists):
    rows = torch.cat([k[lists], k[:4].expand(len(q), -1, -1), k[: len(q), None]], 1)
    return (q @ rows.mT / 6).softmax(-1) @ rows


def of_integers(q, codes, lists):
    rows = codes[lists].to(q.dtype)
    return (q @ rows.mT / 16).softmax(-1) @ rows


def zeroed(q, kv, lists):
    rows = kv[lists].masked_fill(lists[..., None] < 0, 0)
    return (q @ rows.mT / 8).relu() @ rows


def neighbours(q, k, v):
    places = (torch.arange(len(q))[:, None] + torch.arange(-9, 10, 2)).clamp(0, len(k) - 1)
    return (q @ k[places].mT / 6).softmax(-1) @ v[places]


def with_window_and_sink(rows, q, sinks, hidden):
    scores = (q @ rows.mT / 8).masked_fill(hidden[:, None], -math.inf)
    joined = torch.cat([scores, sinks[:, None].expand(len(q), -1, 1)], -1)
    return joined.softmax(-1)[..., :-1] @ rows


def one_pool(q, recent, compressed, sinks, lists):
    window = torch.arange(len(q))[:, None] - torch.arange(8)
    both = torch.cat([window, torch.where(lists < 0, -1, lists + len(recent))], 1)
    rows = torch.cat([recent, compressed])[both.clamp(min=0)]
    return with_window_and_sink(rows, q, sinks, both < 0)


def two_pools(q, recent, compressed, sinks, lists):
    window = torch.arange(len(q))[:, None] - torch.arange(8)
    rows = torch.cat([recent[window.clamp(min=0)], compressed[lists.clamp(min=0)]], 1)
    return with_window_and_sink(rows, q, sinks, torch.cat([window, lists], 1) < 0)


def lists_of(*shape, below, pads=True):
    """They repeat keys. Half end in padding, and one has it inside too."""
    lists = torch.randint(below, shape, dtype=torch.int32)
    if pads:
        lists[..., 0] = 0
        lists[..., ::2, shape[-1] // 3 + 1 :] = -1
        lists[..., 1, 1:3] = -1
    return lists


def floats(*shapes):
    return [torch.randn(shape) for shape in shapes]


CASES = {
    latent: lambda: (*floats((5, 12, 72), (90, 72)), lists_of(5, 150, below=90)),
    keys_as_values: lambda: (*floats((7, 70, 40), (50, 40)), lists_of(7, 33, below=50)),
    unmasked: lambda: (*floats((9, 8, 32), (60, 32), (60, 20)), lists_of(9, 70, below=60)),
    by_kv_head: lambda: (
        *floats((2, 12, 5, 32), (2, 3, 50, 32), (2, 3, 50, 32)),
        lists_of(2, 3, 5, 20, below=50),
    ),
    by_einsum: lambda: (*floats((2, 6, 16, 64), (2, 40, 64)), lists_of(2, 6, 24, below=40)),
    blocks: lambda: (*floats((11, 8, 64), (96, 64), (96, 64)), lists_of(11, 5, below=6)),
    paged: lambda: (
        *floats((6, 4, 32), (12, 8, 32)),
        torch.randperm(12)[:7],
        lists_of(6, 30, below=56),
    ),
    worked_on_first: lambda: (*floats((6, 8, 32), (40, 32), (40, 32)), lists_of(6, 20, below=40)),
    normed_after: lambda: (
        *floats((6, 8, 32), (40, 32), (40, 32), (32,)),
        lists_of(6, 20, below=40),
    ),
    scaled_and_biased: lambda: (
        *floats((6, 8, 32), (40, 32), (40, 1), (40,)),
        lists_of(6, 20, below=40),
    ),
    with_first_and_own: lambda: (*floats((6, 8, 32), (40, 32)), lists_of(6, 20, below=40)),
    of_integers: lambda: (
        torch.randn(6, 8, 32),
        torch.randint(-4, 5, (40, 32), dtype=torch.int8),
        lists_of(6, 20, below=40),
    ),
    zeroed: lambda: (*floats((6, 8, 32), (40, 32)), lists_of(6, 20, below=40)),
    neighbours: lambda: floats((30, 4, 32), (30, 32), (30, 32)),
    one_pool: lambda: (*floats((13, 8, 64), (13, 64), (9, 64), (8,)), lists_of(13, 6, below=9)),
    two_pools: lambda: (*floats((13, 8, 64), (13, 64), (9, 64), (8,)), lists_of(13, 6, below=9)),
}


def placed(inputs, device, dtype=torch.bfloat16):
    return [
        x.detach().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)
        for x in inputs
    ]


def with_gradients(function, inputs):
    with torch.device(inputs[0].device):
        out = function(*inputs)
    upstream = torch.randn(out.shape, generator=torch.Generator("cpu").manual_seed(1))
    leaves = [x for x in inputs if x.requires_grad]
    return out, *torch.autograd.grad(out, leaves, upstream.to(out))


def assert_like_eager(layer, inputs, bound=0.015, **options):
    got = with_gradients(at.fuse(layer, **options), inputs)
    want = with_gradients(layer, placed(inputs, "cpu", torch.float64))
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.cpu() - theirs).norm() < bound * theirs.norm()
    return got


@pytest.mark.parametrize("layer", CASES, ids=lambda layer: layer.__name__)
def test_results_and_gradients(device, layer):
    inputs = placed(CASES[layer](), device)
    assert "attn.gather" in at.fuse(layer).graph(*inputs)
    assert_like_eager(layer, inputs)


@pytest.mark.parametrize(("layer", "size"), [(latent, 576), (keys_as_values, 512)])
def test_deepseeks_sizes(device, layer, size):
    inputs = *floats((3, 64, size), (100, size)), lists_of(3, 130, below=100)
    assert_like_eager(layer, placed(inputs, device))


def test_float32(device):
    assert_like_eager(unmasked, placed(CASES[unmasked](), device, torch.float32), 3e-5)


@pytest.mark.parametrize("layer", [latent, unmasked], ids=lambda layer: layer.__name__)
def test_gradients_in_a_fixed_order(device, layer):
    inputs = placed(CASES[layer](), device)
    first, second = (assert_like_eager(layer, inputs, deterministic=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_heads_that_share_a_list_are_the_rows_of_a_tile():
    for layer, heads in (by_kv_head, 4), (by_einsum, 16):
        text = at.fuse(layer).graph(*placed(CASES[layer](), "cpu"))
        assert f"M = {heads}" in text or f", {heads}, {CASES[layer]()[0].shape[-1]}]" in text


def test_many_lists(device):
    inputs = *floats((600, 2, 16), (20, 16)), lists_of(600, 9, below=20)
    assert_like_eager(keys_as_values, placed(inputs, device))


def test_an_empty_list_gives_zeros(device):
    q, kv, lists = placed(CASES[latent](), device)
    lists[2] = -1
    out, dq, dkv = with_gradients(at.fuse(latent), [q, kv, lists])
    assert not out[2].any()
    assert not dq[2].any()
    others = [0, 1, 3, 4]
    assert out[others].equal(at.fuse(latent)(q[others], kv, lists[others]))
    assert dkv.isfinite().all()


@pytest.mark.parametrize("layer", [latent, unmasked], ids=lambda layer: layer.__name__)
@pytest.mark.parametrize("beyond", [0, 2**31 - 100])
def test_an_index_past_the_end_spoils_its_row_alone(device, layer, beyond):
    *tensors, lists = placed(CASES[layer](), device)
    right = at.fuse(layer)(*tensors, lists)
    lists[3, 5] = len(tensors[1]) + beyond
    out = at.fuse(layer)(*tensors, lists)
    assert out[3].isnan().all()
    assert out[:3].equal(right[:3])


@pytest.mark.parametrize("filler", [0, math.nan])
def test_rows_that_no_list_chooses_add_nothing_to_a_gradient(device, filler):
    q, k, v, weight, lists = CASES[normed_after]()
    k[30:], v[30:] = filler, filler
    _, _, dk, dv, _ = assert_like_eager(normed_after, placed([q, k, v, weight, lists % 30], device))
    assert not dk[30:].any()
    assert not dv[30:].any()


def test_a_norm_after_a_bad_index_spoils_its_row_alone(device):
    *tensors, lists = placed(CASES[normed_after](), device)
    lists[3, 5] = 40
    spoiled = at.fuse(normed_after)(*tensors, lists).isnan().flatten(1)
    assert spoiled[3].all()
    assert spoiled.sum() == spoiled.shape[1]


def test_a_list_that_picks_one_of_two_tables():
    def layer(q, first, second, lists):
        rows = F.embedding(lists, first), F.embedding(lists - len(first), second)
        rows = torch.where(lists[..., None] < len(first), *rows)
        return (q @ rows.mT / 4).softmax(-1) @ rows

    q, first, second, lists = placed(
        [*floats((3, 4, 16), (5, 16), (9, 16)), lists_of(3, 8, below=14, pads=False)], "cpu"
    )
    rows = torch.cat([first, second])[lists]
    want = (q @ rows.mT / 4).softmax(-1) @ rows
    assert (at.fuse(layer)(q, first, second, lists) - want).norm() < 0.02 * want.norm()


def test_keys_from_a_codebook_are_no_copy_for_each_query():
    def layer(q, book, codes):
        return (q @ book[codes].mT / 4).softmax(-1) @ book[codes]

    inputs = *floats((1, 2, 1, 16), (16,)), torch.randint(16, (1, 2, 200, 16))
    assert_like_eager(layer, placed(inputs, "cpu"))


def test_a_copy_for_each_query_is_refused():
    def layer(q, kv, lists):
        rows = kv[lists] + q[:, :1]
        return (q @ rows.mT).softmax(-1) @ rows

    inputs = *floats((500, 2, 64), (100, 64)), lists_of(500, 64, below=100, pads=False)
    with pytest.raises(attnc.UnsupportedError, match=r"test_chosen_keys.py:\d+: .*4,096,000 bytes"):
        at.fuse(layer)(*placed(inputs, "cpu"))
