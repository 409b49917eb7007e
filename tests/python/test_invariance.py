"""With `batch_invariant`, a token has one set of bits, however and with whatever it is run."""

import itertools

import pytest
import torch
from attention_checks import randn
from serving_checks import Cache, assert_requests, ints, offsets

import attnc.torch as at

LENGTH = 1300  # three chunks of keys
CUTS = [0, 1, 70, 511, 513, 1100, 1297, 1299, LENGTH]


def variant(name, device, heads, starts):
    """`starts` has the position of each request's first query."""
    table = randn(device, heads, 40).float()
    documents = (torch.arange(LENGTH, device=device) > 1080).int()

    def relative(score, b, h, i, j):
        return score * 1.3 + table[h, (i + starts[b] - j).clamp(0, 39)] / 3

    return {
        "plain": {},
        "window and sinks": {"window_size": (600, 0), "sinks": randn(device, heads)},
        "cap and slopes": {"softcap": 5.0, "alibi_slopes": table[:, 0].abs() / 100},
        "score": {"score_mod": relative},
        "fill": {"score_mod": lambda s, b, h, i, j: s.masked_fill(j < i + starts[b] - 90, -1e9)},
        "mask": {
            "mask_mod": lambda b, h, i, j: (documents[i + starts[b]] == documents[j]) | (j < 3)
        },
        "window by head": {"mask_mod": lambda b, h, i, j: j >= i + starts[b] - 400 * h},
        "peaked": {"softmax_scale": 3000.0},
    }[name]


def in_steps(q, cache, pools, starts, options):
    """Each part of the prompt in a step of its own, beside other requests."""
    outs, lses = [], []
    for step, (begin, end) in enumerate(itertools.pairwise(CUTS)):
        others = [(0, 0), (3, 1), (40, 2), (1, 90)][step % 4]
        queries = [end - begin] + [others[1]] * others[0]
        keys = [end] + [200] * others[0]
        starts[: len(keys)] = ints(q.device, keys) - ints(q.device, queries)
        rows = torch.cat([q[begin:end], randn(q.device, sum(queries[1:]), *q.shape[1:])])
        layout = {"cu_seqlens_q": offsets(q.device, queries), "max_seqlen_q": max(queries)}
        if others == (0, 0):
            rows, layout = rows[None], {}
        out, lse = at.flash_attn_with_kvcache(
            *(rows, *pools),
            cache_seqlens=ints(q.device, keys),
            block_table=cache.table.expand(len(keys), -1),
            return_softmax_lse=True,
            **layout | options,
        )
        outs.append(out.flatten(0, -3)[: end - begin])
        lses.append(lse.flatten(0, -2)[:, : end - begin])
    return torch.cat(outs), torch.cat(lses, 1)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("plain", size) for size in (128, 256)),
        ("window and sinks", 64),
        ("cap and slopes", 80),
        *((name, 32) for name in ("score", "fill", "mask", "window by head", "peaked")),
    ],
)
def test_chunks_decoding_and_training_agree(device, name, size):
    cache, q = Cache(device, [LENGTH], heads=1, size=size), randn(device, LENGTH, 4, size)
    k, v, whole = cache.k[0, :LENGTH], cache.v[0, :LENGTH], offsets(device, [LENGTH])
    starts = ints(device, [0] * 64)
    options = variant(name, device, 4, starts) | {"causal": True, "batch_invariant": True}
    out, lse, _ = at.flash_attn_varlen_func(
        q.clone().requires_grad_(),
        k,
        v,
        whole,
        whole,
        LENGTH,
        LENGTH,
        return_attn_probs=True,
        **options,
    )
    if name != "peaked":
        assert_requests([out.detach()], [lse.detach()], [q], [k], [v], **options)
    assert torch.equal(at.flash_attn_func(q[None], k[None], v[None], **options)[0], out)
    stepped = in_steps(q, cache, (cache.pooled(cache.k), cache.pooled(cache.v)), starts, options)
    assert torch.equal(stepped[0], out) and torch.equal(stepped[1], lse)


@pytest.mark.parametrize("kind", ["e4m3", "int4", "latent"])
def test_other_caches_keep_their_bits(device, kind):
    size = 576 if kind == "latent" else 64
    cache, q = Cache(device, [LENGTH], heads=1, size=size), randn(device, LENGTH, 2, size)
    pools = [cache.pooled(x.nan_to_num()) for x in (cache.k, cache.v)]
    options = {"causal": True, "batch_invariant": True}
    if kind == "latent":
        pools[1] = pools[0][..., :512]
    else:
        by = "head" if kind == "e4m3" else 32
        pools, scales = zip(*(at.quantize_cache(x, kind, by=by) for x in pools), strict=True)
        options |= {"k_descale": scales[0], "v_descale": scales[1]}
    out, lse = cache.run(q[None], *pools, **options)
    stepped = in_steps(q, cache, pools, ints(device, [0] * 64), options)
    assert out.isfinite().all()
    assert torch.equal(stepped[0], out[0]) and torch.equal(stepped[1], lse[0])


def test_long_chunks_fold_alike_split_or_not(device):
    cache, q = Cache(device, [4700, 9000], heads=1, size=32), randn(device, 2, 1, 4, 32)
    split = cache.check(q, batch_invariant=True)
    assert torch.equal(cache.run(q, batch_invariant=True, num_splits=1)[0], split)


def test_int8_products_keep_their_bits_in_a_longer_sequence(device):
    q, k, v = randn(device, 3, 1, 200, 2, 64)
    options = {"causal": True, "int8_qk": True, "batch_invariant": True}
    whole = at.flash_attn_func(q, k + 30, v, **options)
    start = at.flash_attn_func(q[:, :90], k[:, :90] + 30, v[:, :90], **options)
    assert torch.equal(whole[:, :90], start)
    exact = at.flash_attn_func(q, k + 30, v, causal=True)
    assert (whole - exact).norm() < 0.03 * exact.norm()
