"""Lists of keys that are scattered into a mask are gathered, and a key listed twice counts once."""

import math

import pytest
import torch
import torch.nn.functional as F
from test_chosen_keys import assert_like_eager, floats, lists_of, placed, with_gradients
from variant_checks import Work

import attnc
import attnc.torch as at
from attnc.torch._trace import bound, scatters, tracer

INF = math.inf


def chosen(lists, size):
    """-1 goes to a column that is cut off."""
    table = torch.zeros(*lists.shape[:-1], size + 1, dtype=torch.bool)
    return table.scatter(-1, lists.where(lists >= 0, size).long(), True)[..., :size]


def earlier(q, k):
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])


def booleans(q, k, v, lists):
    visible = chosen(lists, k.shape[2])[:, None] & earlier(q, k)
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def added(q, kv, lists):
    """As DeepSeek writes it, with q of [batch, queries, heads, size]."""
    scores = torch.einsum("bshc,btc->bsht", q, kv) / 8
    mask = torch.full((*q.shape[:2], kv.shape[1]), -INF).scatter_(-1, lists, 0)
    scores += mask.unsqueeze(2)
    return torch.einsum("bsht,btc->bshc", scores.softmax(-1), kv[..., :64])


def by_kv_head(q, k, v, lists):
    hidden = torch.ones(*lists.shape[:3], k.shape[2] + 1).scatter(-1, lists.long() + 1, 0)[..., 1:]
    k, v, hidden = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v, hidden))
    out = (q @ k.mT / 6).masked_fill(hidden == 1, -INF).softmax(-1) @ v
    return out.transpose(1, 2).flatten(2)


def blocks(q, k, v, lists):
    """The last block is cut short."""
    table = chosen(lists, -(-k.shape[1] // 16)).repeat_interleave(16, -1)[..., : k.shape[1]]
    return (q @ k.mT / 6).masked_fill(~(table & earlier(q, k)), -INF).softmax(-1) @ v


def blocks_by_index(q, k, v, lists):
    table = torch.where(chosen(lists, len(k[0]) // 8), 0, -INF)
    return ((q @ k.mT + table[:, torch.arange(len(k[0])) // 8].to(q.dtype)) / 6).softmax(-1) @ v


def biased_with_sinks(q, k, v, bias, sinks, lists):
    distance = (torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])).abs()
    scores = 5 * torch.tanh(q @ k.mT / 30) + bias[distance.clamp(max=7)]
    scores = scores.masked_fill(~chosen(lists, k.shape[1]), -INF)
    joined = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return joined.softmax(-1)[..., :-1] @ v


def by_hand(q, k, v, lists):
    scores = (q @ k.mT / 6).masked_fill(~chosen(lists, k.shape[1]), -INF)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def no_softmax(q, k, v, lists):
    return ((q @ k.mT / 6).sigmoid() * chosen(lists, k.shape[1])) @ v


def one_list_for_all(q, k, v, lists):
    return F.scaled_dot_product_attention(q, k, v, chosen(lists[:1], k.shape[1]))


def or_a_window(q, k, v, lists):
    return F.scaled_dot_product_attention(
        q, k, v, chosen(lists, k.shape[1]) | earlier(q, k).triu(70)
    )


def masked_after_softmax(q, k, v, lists):
    return ((q @ k.mT / 6).softmax(-1) * chosen(lists, k.shape[1])) @ v


def only_lowered(q, k, v, lists):
    return (q @ k.mT / 6).where(chosen(lists, k.shape[1]), -2).softmax(-1) @ v


def all_but_the_listed(q, k, v, lists):
    return F.scaled_dot_product_attention(q, k, v, ~chosen(lists, k.shape[1]))


def by_bits(q, k, v, lists):
    """The last key has the bit that the lists set, too."""
    bits = chosen(lists, k.shape[1]).int() * 2 + 1 | 2 * (
        torch.arange(k.shape[1]) == k.shape[1] - 1
    )
    return F.scaled_dot_product_attention(q, k, v, bits > 1)


def shared(count=20, below=90, kv_heads=1, keys=90):
    kv = kv_heads, keys, 32
    return *floats((4, 7, 32), kv, kv), lists_of(7, count, below=below)


GATHERED = {
    booleans: lambda: (*floats((2, 8, 5, 32), *[(2, 2, 40, 32)] * 2), lists_of(2, 5, 30, below=40)),
    added: lambda: (*floats((2, 3, 16, 72), (2, 400, 72)), torch.randint(400, (2, 3, 300))),
    by_kv_head: lambda: (
        *floats((2, 6, 5, 32), *[(2, 3, 50, 32)] * 2),
        lists_of(2, 3, 5, 20, below=50),
    ),
    blocks: lambda: shared(4, below=6),
    blocks_by_index: lambda: shared(5, below=11, keys=88),
    biased_with_sinks: lambda: (*shared()[:3], *floats((8,), (4,)), shared()[3]),
    by_hand: lambda: shared(kv_heads=4),
    no_softmax: shared,
}


@pytest.fixture
def graphs(monkeypatch):
    """The text of each graph that runs."""
    texts, original = [], bound.compile_text
    monkeypatch.setattr(bound, "compile_text", lambda *x: texts.append(x[0]) or original(*x))
    return texts


@pytest.mark.parametrize("layer", GATHERED, ids=lambda layer: layer.__name__)
def test_results_and_gradients(device, graphs, layer):
    assert_like_eager(layer, placed(GATHERED[layer](), device, torch.float16), 0.004)
    assert "attn.gather" in graphs[0]


def test_a_saved_graph_takes_short_lists_as_they_are():
    inputs = placed(shared(6, below=9), "cpu", torch.float16)
    text = at.fuse(by_hand).graph(*inputs)
    assert "attn.gather" in text
    assert "%lists" in text
    assert "%distinct" not in text


def test_short_lists_are_made_distinct_in_such_a_graph(device, monkeypatch):
    monkeypatch.setattr(tracer, "as_gathers", lambda results, _: scatters.as_gathers(results, True))
    assert_like_eager(lambda *x: by_hand(*x), placed(shared(6, below=9), device))


def test_under_torch_compile():
    torch.compiler.reset()
    inputs = placed(GATHERED[booleans](), "cpu")
    compiled = torch.compile(at.fuse(booleans), backend="aot_eager", fullgraph=True)
    results = (with_gradients(layer, inputs) for layer in (compiled, at.fuse(booleans)))
    assert all(map(torch.equal, *results))


def test_one_list_for_all_queries(device):
    assert_like_eager(one_list_for_all, placed(shared(300), device))


@pytest.mark.parametrize(
    "layer",
    [or_a_window, masked_after_softmax, only_lowered, all_but_the_listed, by_bits],
    ids=lambda layer: layer.__name__,
)
def test_a_mask_under_which_other_keys_count_stays_one(device, graphs, layer):
    assert_like_eager(layer, placed(shared(6), device))
    assert "attn.gather" not in graphs[0]


@pytest.mark.parametrize(("keys", "gathers"), [(90, False), (4100, True)])
def test_blocks_that_no_heads_share_are_gathered_if_few_of_the_keys(keys, gathers):
    inputs = placed(shared(4, below=6, kv_heads=4, keys=keys), "cpu")
    assert ("attn.gather" in at.fuse(blocks).graph(*inputs)) == gathers


def test_an_empty_list_gives_zeros(device):
    *tensors, lists = placed(GATHERED[booleans](), device)
    lists[:, 2] = -1
    out, dq, *others = with_gradients(at.fuse(booleans), [*tensors, lists])
    assert not out[:, :, 2].any()
    assert not dq[:, :, 2].any()
    assert all(x.isfinite().all() for x in others)


@pytest.mark.parametrize("bad", [-1, 400, 2**32 + 5])
def test_a_bad_index_spoils_its_row_alone(device, bad):
    *tensors, lists = placed(GATHERED[added](), device)
    with torch.device(device):
        right = at.fuse(added)(*tensors, lists)
        lists[1, 2, 77] = bad
        out = at.fuse(added)(*tensors, lists)
    assert out[1, 2].isnan().all()
    assert out.flatten(0, 1)[:-1].equal(right.flatten(0, 1)[:-1])


def test_other_lengths_and_lists_take_the_same_trace(monkeypatch):
    fused = at.fuse(by_hand)
    fused(*placed(shared(300), "cpu"))
    work, inputs = Work(monkeypatch), placed(shared(310, below=100, keys=100), "cpu")
    want = by_hand(*placed(inputs, "cpu", torch.float64))
    assert (fused(*inputs) - want).norm() < 0.01 * want.norm()
    assert work.traces == 0


def test_a_long_list_that_must_stay_a_mask_is_refused():
    with pytest.raises(attnc.UnsupportedError, match=r"scattered_keys.py:\d+: scatter: .*256"):
        at.fuse(or_a_window)(*placed(shared(300), "cpu"))
