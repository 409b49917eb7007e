"""FlashMLA's functions, against their math in float64."""

import math

import pytest
import torch

import attnc
import attnc.torch as at

FP8 = torch.float8_e4m3fn


def plain(q, rows, lists, scale, width, sinks=None, counts=None):
    """For [queries, heads, size] and [queries, count]: the output, greatest score and LSE."""
    q, rows, lists = q.cpu().double(), rows.cpu().double(), lists.cpu().long()
    hidden = (lists < 0) | (lists >= len(rows))
    if counts is not None:
        hidden |= torch.arange(lists.shape[1]) >= counts.cpu()[:, None]
    keys = rows[lists.clamp(0, len(rows) - 1)].masked_fill(hidden[..., None], 0)
    scores = (q @ keys.mT * scale).masked_fill(hidden[:, None], -math.inf)
    lse = scores.logsumexp(-1)
    total = lse if sinks is None else lse.logaddexp(sinks.cpu().double())
    out = (scores - total[..., None]).exp().nan_to_num(0) @ keys[..., :width]
    return out, scores.amax(-1), lse.masked_fill(lse.isinf(), math.inf)


def assert_near(got, want):
    assert (got[0].cpu() - want[0]).norm() < 6e-3 * want[0].norm()
    for ours, theirs in zip(got[1:], want[1:], strict=True):
        torch.testing.assert_close(ours.cpu().double(), theirs, atol=1e-2, rtol=0)


def lists_for(device, *shape, slots):
    """With padding of both kinds, never slot 0, and last an empty one."""
    lists = torch.randint(1, slots + slots // 8, shape, dtype=torch.int32)
    lists[..., 3::7] = -1
    lists.view(-1, shape[-1])[-1] = -1
    return lists.to(device)


def sinks_for(device, heads):
    sinks = 3 + torch.randn(heads, device=device)
    sinks[0], sinks[1] = math.inf, -math.inf
    return sinks


def cache_of(device, width, pages=3, size=32):
    """A quantized cache, and the rows that it stands for."""
    count, groups, tail = {656: (512, 4, 64), 584: (448, 7, 64), 528: (512, 16, 0)}[width]
    codes = (64 * torch.randn(pages, size, groups, count // groups)).to(FP8)
    turned = torch.randn(pages, size, tail).bfloat16()
    powers = torch.randint(119, 122, (pages, size, groups), dtype=torch.uint8)
    scales = (1 + torch.rand(powers.shape)) / 96 if width == 656 else 2 ** (powers - 127.0)
    rows = torch.cat([(codes.float() * scales[..., None]).flatten(2), turned], 2)
    codes = codes.flatten(2).view(torch.uint8)
    if width == 656:
        cache = torch.cat([codes, scales.view(torch.uint8), turned.view(torch.uint8)], 2)
    elif width == 584:
        tokens = torch.cat([codes, turned.view(torch.uint8)], 2)
        cache = torch.cat(
            [tokens.flatten(1), torch.cat([powers, powers[..., :1]], 2).flatten(1)], 1
        )
    else:
        cache = torch.cat([codes, powers], 2)
    return cache.view(pages, size, 1, width).to(device), rows.flatten(0, 1)


@pytest.mark.parametrize(("heads", "size", "extras"), [(64, 576, False), (8, 512, True)])
def test_sparse_prefill(device, heads, size, extras):
    q = torch.randn(4, heads, size, device=device).bfloat16()
    kv = torch.randn(90, 1, size, device=device).bfloat16()
    kv[0] = math.nan
    lists = lists_for(device, 4, 1, 140, slots=90)
    sinks = sinks_for(device, heads) if extras else None
    counts = torch.tensor([140, 0, 67, 9], device=device).int() if extras else None
    out = torch.empty(4, heads, 512, device=device).bfloat16() if extras else None
    got = at.flash_mla_sparse_fwd(q, kv, lists, 0.05, 512, sinks, counts, out)
    assert_near(got, plain(q, kv[:, 0], lists[:, 0], 0.05, 512, sinks, counts))
    assert not extras or got[0] is out


@pytest.mark.parametrize(
    ("width", "size", "heads"), [(656, 576, 64), (656, 576, 16), (584, 512, 64), (528, 512, 8)]
)
def test_sparse_decoding(device, width, size, heads):
    cache, rows = cache_of(device, width)
    q = torch.randn(2, 2, heads, size, device=device).bfloat16()
    lists = lists_for(device, 2, 2, 300, slots=96)
    out, lse = at.flash_mla_with_kvcache(
        q, cache, None, None, 512, *at.get_mla_metadata(), is_fp8_kvcache=True, indices=lists
    )
    want = plain(q.flatten(0, 1), rows, lists.flatten(0, 1), size**-0.5, 512)
    assert_near((out.flatten(0, 1), lse.mT.flatten(0, 1)), want[::2])


@pytest.mark.parametrize("has_sinks", [False, True])
def test_two_caches_under_one_softmax(device, has_sinks):
    (cache, rows), (extra, more) = cache_of(device, 584), cache_of(device, 584, 20, 2)
    q = torch.randn(3, 1, 16, 512, device=device).bfloat16()
    lists, others = lists_for(device, 3, 1, 64, slots=96), lists_for(device, 3, 1, 32, slots=40)
    counts = torch.tensor([0, 50, 64], device=device).int()
    sinks = sinks_for(device, 16) if has_sinks else None
    given = q, cache, None, None, 512, None, None, 0.04, False, True, lists, sinks
    out, lse = at.flash_mla_with_kvcache(*given, extra, others, counts)
    lists, others = lists[:, 0].cpu(), others[:, 0].cpu()
    lists[(lists >= 96) | (torch.arange(64) >= counts.cpu()[:, None])] = -1
    both = torch.cat([lists, torch.where(others < 0, -1, others + 96)], 1)
    want = plain(q[:, 0], torch.cat([rows, more]), both, 0.04, 512, sinks)
    assert_near((out[:, 0], lse[..., 0]), want[::2])


def test_a_request_has_the_same_bits_in_any_batch(device):
    cache, _ = cache_of(device, 656)
    q = torch.randn(3, 1, 16, 576, device=device).bfloat16()
    lists = lists_for(device, 3, 1, 700, slots=96)

    def attend(count):
        options = {"is_fp8_kvcache": True, "indices": lists[:count], "enable_batch_invariant": True}
        return at.flash_mla_with_kvcache(q[:count], cache, None, None, 512, None, **options)[0]

    assert attend(3)[:1].equal(attend(1))


def test_dense_decoding(device):
    q = torch.randn(1, 2, 16, 576, device=device).bfloat16()
    cache = torch.randn(3, 64, 1, 576, device=device).bfloat16()
    table, lengths = (torch.tensor(x, device=device).int() for x in ([[2, 0]], [100]))
    out, lse = at.flash_mla_with_kvcache(q, cache, table, lengths, 512, None, causal=True)
    lists = torch.cat([torch.arange(128, 192), torch.arange(36)]).repeat(2, 1)
    lists[0, -1] = -1
    assert_near((out[0], lse[0].T), plain(q[0], cache.flatten(0, 2), lists, 1 / 24, 512)[::2])


def test_under_torch_compile():
    q, kv = torch.randn(2, 8, 64).bfloat16(), torch.randn(9, 1, 64).bfloat16()
    lists = lists_for("cpu", 2, 1, 5, slots=9)

    def layer(q):
        return at.flash_mla_sparse_fwd(q + 1, kv, lists, 0.1, 32)[0] * 2

    assert torch.compile(layer, backend="eager")(q).equal(layer(q))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": True}, "no causal mask"),
        ({"is_fp8_kvcache": False}, "make them agree"),
        ({"indices": torch.zeros(1, 1, 4).long()}, "indices is torch.int64"),
        ({"k_cache": torch.zeros(1, 4, 1, 352, dtype=torch.uint8)}, "352 bytes a token"),
        ({"extra_topk_length": torch.zeros(1).int()}, "go together"),
        ({"q": torch.zeros(1, 1, 8, 576).bfloat16().requires_grad_()}, "no backward pass"),
    ],
)
def test_refusals(changes, message):
    given = {
        "q": torch.zeros(1, 1, 8, 576).bfloat16(),
        "k_cache": cache_of("cpu", 656)[0],
        "is_fp8_kvcache": True,
        "indices": torch.zeros(1, 1, 4).int(),
    }
    unused = dict.fromkeys(["block_table", "cache_seqlens", "tile_scheduler_metadata"])
    with pytest.raises(attnc.Error, match=message):
        at.flash_mla_with_kvcache(**given | changes, head_dim_v=512, **unused)
