"""FlashAttention's own modules, as provide_flash_attn serves them."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import math
import pickle
import sys

import pytest
import torch
from attention_checks import assert_rows_near, randn
from serving_checks import Cache, attend, ints, offsets, scores_and_values

import attnc
import attnc.torch as at


@pytest.fixture
def unprovided(monkeypatch):
    """Other tests' processes must not find FlashAttention."""

    def take():
        return {x: sys.modules.pop(x) for x in list(sys.modules) if x.startswith("flash_attn")}

    before = take()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    take()
    sys.modules.update(before)


@pytest.fixture
def fa2(unprovided):
    at.provide_flash_attn(override=True)
    return importlib.import_module("flash_attn")


@pytest.fixture
def fa3(fa2):
    return importlib.import_module("flash_attn_interface")


def each(*operands, **options):
    return torch.stack(
        [attend(*x, b, **options)[0] for b, x in enumerate(zip(*operands, strict=True))]
    )


def turned(x, angles, interleaved):
    """[..., tokens, heads, size] by [..., tokens, pairs], as complex numbers."""
    pairs, x = angles.shape[-1], x.double().clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles.double()).exp()[..., None, :]
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def test_the_modules_look_installed(fa2, fa3):
    from flash_attn.bert_padding import pad_input
    from flash_attn.flash_attn_interface import flash_attn_func
    from flash_attn.layers.rotary import RotaryEmbedding
    from flash_attn_3 import flash_attn_interface

    at.provide_flash_attn()
    assert sys.modules["flash_attn"] is fa2 and flash_attn_func is fa2.flash_attn_func
    assert fa2.bert_padding.pad_input is pad_input and issubclass(RotaryEmbedding, torch.nn.Module)
    assert importlib.util.find_spec("flash_attn_interface")
    assert importlib.metadata.version("flash_attn") == fa2.__version__
    assert flash_attn_interface.flash_attn_func is fa3.flash_attn_func
    owners = importlib.metadata.packages_distributions()
    assert owners["flash_attn_interface"] == owners["flash_attn_3"] == ["flash-attn-3"]
    for function in fa2.flash_attn_func, fa3.flash_attn_func, pad_input:  # a model may hold one
        assert pickle.loads(pickle.dumps(function)) is function
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("flash_attn.ops")


@pytest.mark.parametrize("imported", [False, True])
def test_an_installation_is_hidden_only_when_told(unprovided, tmp_path, monkeypatch, imported):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("real = True")
    monkeypatch.syspath_prepend(tmp_path)
    if imported:
        assert importlib.import_module("flash_attn").real
    with pytest.raises(attnc.InvalidArgumentError, match=f"{tmp_path}.*override=True"):
        at.provide_flash_attn()
    assert "flash_attn_interface" not in sys.modules
    at.provide_flash_attn(override=True)
    assert not hasattr(importlib.import_module("flash_attn"), "real")


def test_the_signatures_are_their_own(fa2, fa3):
    descales, scores = "q_descale k_descale v_descale", "window_size attention_chunk softcap"
    tail = (
        f"softmax_scale causal qv {descales} {scores} num_splits pack_gqa deterministic sm_margin"
    )
    for function, names in {
        fa2.flash_attn_func: "q k v dropout_p softmax_scale causal window_size softcap "
        "alibi_slopes deterministic return_attn_probs",
        fa3.flash_attn_func: f"q k v {tail} return_attn_probs",
        fa3.flash_attn_varlen_func: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
        f"seqused_q seqused_k {tail} return_attn_probs",
        fa3.flash_attn_with_kvcache: "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens "
        "cache_batch_idx cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q "
        f"rotary_seqlens {descales} softmax_scale causal {scores} rotary_interleaved "
        "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()
    with pytest.raises(TypeError, match="sinks"):
        fa2.flash_attn_func(*randn("cpu", 3, 1, 4, 2, 32), sinks=None)


def test_any_negative_side_is_no_limit(fa2, fa3):
    q, k, v = randn("cpu", 3, 2, 20, 2, 32)
    want = each(q, k, v, window_size=(5, -1))
    assert_rows_near(fa2.flash_attn_func(q, k, v, 0.0, None, False, (5, -3)), want)
    assert_rows_near(fa3.flash_attn_func(q, k, v, window_size=torch.tensor([5, -3])), want)


@pytest.mark.parametrize("packed", [False, True])
def test_the_weights_under_dropout_are_those_that_were_used(fa2, device, packed):
    q, kv = randn(device, 2, 40, 4, 32).requires_grad_(), randn(device, 2, 300, 2, 2, 32)
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if packed:
        lengths = offsets(device, [40, 40]), offsets(device, [300, 300]), 40, 300
        flat = q.flatten(0, 1), kv.flatten(0, 1)
        out, _, signed = fa2.flash_attn_varlen_kvpacked_func(*flat, *lengths, **options)
    else:
        out, _, signed = fa2.flash_attn_func(q, *kv.unbind(2), **options)
    assert fa2.flash_attn_interface._get_block_size_n(device, 32, True, True) >= 300
    wanted = []
    for b in range(2):
        scores, values = scores_and_values(q[b], *kv[b].unbind(1), b, options)
        shifted = (scores - scores.amax(-1, keepdim=True)).exp()
        torch.testing.assert_close(signed[b].abs().double(), shifted, rtol=0.02, atol=1e-4)
        assert 0.23 < (signed[b] < 0).sum() / scores.isfinite().sum() < 0.27
        wanted.append(((scores.softmax(-1) * (signed[b] >= 0) / 0.75) @ values).transpose(0, 1))
    out, want = out.view_as(q), torch.stack(wanted)
    assert_rows_near(out, want)
    assert_rows_near(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, want)))


@pytest.mark.parametrize("packed", [False, True])
def test_the_separate_passes_train_a_ring(fa2, device, packed):
    """Each block of keys gets the merged output and LSE, and so its share of the gradients."""
    q, dout = randn(device, 2, 2, 20, 4, 32)
    k, v = randn(device, 2, 2, 40, 2, 32)
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    want = each(*leaves, causal=True)
    wanted = torch.autograd.grad(want, leaves, dout.double())

    passes, starts = fa2.flash_attn_interface, offsets(device, [20, 20])
    forward, backward, lengths = passes._flash_attn_forward, passes._flash_attn_backward, ()
    blocks = list(zip(k.chunk(2, 1), v.chunk(2, 1), strict=True))
    if packed:
        forward, backward = passes._flash_attn_varlen_forward, passes._flash_attn_varlen_backward
        q, dout, lengths = q.flatten(0, 1), dout.flatten(0, 1), (starts, starts, 20, 20)
        blocks = [[x.flatten(0, 1) for x in block] for block in blocks]
    options = [
        (*lengths, 0.0, 32**-0.5, causal, -1, -1, 0.0, None, False) for causal in (False, True)
    ]
    parts = [forward(q, *block, *own)[:2] for block, own in zip(blocks, options, strict=True)]
    out, lse = at.merge_attention(*zip(*parts, strict=True))
    assert_rows_near(out.view_as(want), want)

    shares = [[torch.full_like(x, math.nan) for x in (q, *block)] for block in blocks]
    for block, share, own in zip(blocks, shares, options, strict=True):
        backward(dout, q, *block, out, lse.mT.contiguous().mT, *share, *own)
    dq, dk, dv = ([x.view(2, 20, -1, 32) for x in pair] for pair in zip(*shares, strict=True))
    for got, right in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), wanted, strict=True):
        assert_rows_near(got, right.double())


def test_the_separate_passes_share_their_dropout(fa2, device):
    passes, (q, k, v, dout) = fa2.flash_attn_interface, randn(device, 4, 1, 24, 2, 32)
    options = 0.25, 32**-0.5, False, -1, -1, 0.0, None
    out, lse, signed, state = passes._wrapped_flash_attn_forward(q, k, v, *options, True)
    weights = scores_and_values(q[0], k[0], v[0], 0, {})[0].softmax(-1) * (signed[0] > 0) / 0.75
    assert_rows_near(out[0], torch.einsum("hij,jhd->ihd", weights, v[0].double()))

    dv = torch.empty_like(v)
    arguments = dout, q, k, v, out, lse, None, None, dv, *options, False
    products = passes._wrapped_flash_attn_backward(*arguments, state)
    assert_rows_near(dv[0], torch.einsum("hij,ihd->jhd", weights, dout[0].double()))
    torch.testing.assert_close(products, (dout.float() * out.float()).sum(-1).mT)
    with pytest.raises(attnc.InvalidArgumentError, match="pass the rng_state"):
        passes._flash_attn_backward(*arguments)
    with pytest.raises(attnc.InvalidArgumentError, match=r"softmax_lse is \[1, 24, 2\]"):
        passes._flash_attn_backward(*arguments[:5], lse.mT, *arguments[6:], state)
    out = passes._flash_attn_forward(q.clone().requires_grad_(), k, v, *options, False)[0]
    with pytest.raises(attnc.UnsupportedError, match="on its own"):
        out.sum().backward()


def test_they_compile(fa2, fa3):
    q, k, v = randn("cpu", 3, 2, 20, 2, 32)

    def both(q, k, v):
        return fa2.flash_attn_func(q, k, v, causal=True), fa3.flash_attn_func(q, k, v, None, True)

    for out in torch.compile(both, fullgraph=True, backend="aot_eager")(q, k, v):
        assert_rows_near(out, each(q, k, v, causal=True))


def test_padding_goes_there_and_back_with_gradients(fa2):
    x, mask = (
        randn("cpu", 2, 5, 3).requires_grad_(),
        ints("cpu", [[1, 1, 0, 0, 0], [0, 1, 1, 1, 0]]),
    )
    rows, indices, starts, longest, used = fa2.bert_padding.unpad_input(x, mask)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [2, 3])
    assert starts.dtype == used.dtype == torch.int32
    padded = fa2.bert_padding.pad_input(rows, indices, 2, 5)
    assert padded.equal(x * mask[..., None])
    assert torch.autograd.grad(padded.sum(), x)[0].equal(mask[..., None].expand_as(x))
    _, _, starts, _, used = fa2.bert_padding.unpad_input(x, mask, 1 - mask)
    assert (starts.tolist(), used.tolist()) == ([0, 5, 10], [2, 3])
    lengths = ints("cpu", [[2, 1, 0, 0, 0], [5, 0, 0, 0, 0]])
    _, indices, starts, longest = fa2.bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert (indices.tolist(), starts.tolist(), longest) == (
        [0, 1, 2, *range(5, 10)],
        [0, 2, 3, 8],
        5,
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_embedding(fa2, interleaved):
    rotate, angles = fa2.layers.rotary.apply_rotary_emb, torch.rand(20, 8) * 6
    tables, x = (angles.cos(), angles.sin(), interleaved), torch.randn(2, 6, 3, 32)
    first = ints("cpu", [3, 11])
    want = turned(x, angles[first[:, None] + torch.arange(6)], interleaved).float()
    torch.testing.assert_close(rotate(x, *tables, seqlen_offsets=first), want)
    packed = rotate(x.flatten(0, 1), *tables, False, first, offsets("cpu", [6, 6]), 6)
    torch.testing.assert_close(packed, want.flatten(0, 1))
    for make in torch.clone, lambda leaf: leaf:
        leaf = x.clone().requires_grad_()
        out = rotate(given := make(leaf), *tables, True, first)
        torch.testing.assert_close((out, given), (want, want))
        torch.testing.assert_close(torch.autograd.grad(out, leaf, want)[0], x)
    assert rotate(x, *tables, seqlen_offsets=first + 4)[1, 5, :, :16].isnan().all()
    with pytest.raises(ValueError, match="need 21"):
        rotate(x, *tables, seqlen_offsets=15)


def test_the_rotary_module_rotates_queries_and_keys_in_place(fa2):
    module, qkv = fa2.layers.rotary.RotaryEmbedding(16), torch.randn(2, 6, 3, 2, 32)
    angles = torch.arange(4, 10)[:, None] * 1e4 ** -(torch.arange(8) / 8)
    want = qkv.clone()
    want[:, :, 0], want[:, :, 1] = (turned(qkv[:, :, n], angles, False) for n in (0, 1))
    q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 4)
    grouped = module(qkv.flatten(2, 3).clone(), seqlen_offset=4, num_heads_q=2)
    assert module(qkv, seqlen_offset=4) is qkv
    torch.testing.assert_close((qkv, q, kv), (want, want[:, :, 0], want[:, :, 1:]))
    torch.testing.assert_close(grouped, want.flatten(2, 3))
    decaying = fa2.layers.rotary.RotaryEmbedding(16, scale_base=8)(torch.ones(1, 6, 3, 1, 16))
    products = decaying[0, :, 0, 0] @ decaying[0, :, 1, 0].T
    torch.testing.assert_close(products[1:, 1:], products[:-1, :-1])
    assert products[5, 0] < products[0, 5]


def test_pages_run_on_inputs_that_ask_for_gradients(fa2):
    cache, q = Cache("cpu", [40, 19]), randn("cpu", 2, 3, 4, 64).requires_grad_()
    lengths = offsets("cpu", [3, 3]), offsets("cpu", [40, 19]), 3, 40
    pools = cache.pooled(cache.k), cache.pooled(cache.v)
    out = fa2.flash_attn_varlen_func(q.flatten(0, 1), *pools, *lengths, block_table=cache.table)
    assert_rows_near(out.view_as(q), each(q, cache.used(cache.k), cache.used(cache.v)))
    with pytest.raises(attnc.UnsupportedError, match="block_table has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("size", [256, 512])
def test_qv_adds_its_products_with_the_values(fa3, device, size):
    q, k = randn(device, 2, 70, 2, 64).requires_grad_(), randn(device, 2, 90, 1, 64)
    qv, v = randn(device, 2, 70, 2, size), randn(device, 2, 90, 1, size)
    want = each(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, causal=True)
    out, lse = fa3.flash_attn_func(q, k, v, causal=True, qv=qv, return_attn_probs=True)
    assert_rows_near(out, want)
    lengths = offsets(device, [70, 70]), offsets(device, [90, 90]), 70, 90
    *packed, rest = (x.flatten(0, 1) for x in (q, k, v, qv))
    assert_rows_near(
        fa3.flash_attn_varlen_func(*packed, *lengths, causal=True, qv=rest).view_as(qv), want
    )
    assert lse.shape == (2, 2, 70)
    with pytest.raises(attnc.UnsupportedError, match="has no gradient"):
        out.sum().backward()


def test_padded_batches_with_used_lengths(fa3, device):
    q, k, v = randn(device, 3, 2, 30, 2, 64)
    used = ints(device, [30, 7]), ints(device, [11, 30])
    out, lse = fa3.flash_attn_varlen_func(q, k, v, *[None] * 4, *used, return_attn_probs=True)
    assert_rows_near(out[0], attend(q[0], k[0, :11], v[0, :11])[0])
    want, want_lse, _ = attend(q[1, :7], k[1], v[1])
    assert_rows_near(out[1, :7], want)
    torch.testing.assert_close(lse[1, :, :7].double(), want_lse, rtol=1e-3, atol=1e-2)


def test_descales_leave_16_bit_tensors_alone(fa3):
    q, k, v = randn("cpu", 3, 2, 9, 2, 32).requires_grad_()
    descales = {f"{x}_descale": torch.full((2, 2), 3.0) for x in "qkv"}
    want = each(q, k, v)
    assert_rows_near(fa3.flash_attn_with_kvcache(q, k, v, **descales), want)
    assert_rows_near(fa3.flash_attn_varlen_func(q, k, v, None, None, 9, 9, **descales), want)
    assert_rows_near(out := fa3.flash_attn_func(q, k, v, **descales), want)
    assert_rows_near(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, want)))
    codes = v.detach().to(torch.float8_e4m3fn)
    out = fa3.flash_attn_func(q, k, codes, **descales)
    assert_rows_near(out, each(q, k, 3 * codes.float()))


def test_grouped_heads_in_one_tensor_train(fa3):
    qkv = randn("cpu", 2, 20, 8, 32).requires_grad_()
    out = fa3.flash_attn_qkvpacked_func(qkv, causal=True, attention_chunk=8, num_heads_q=4)
    want = each(*qkv.split([4, 2, 2], 2), causal=True, mask_mod=lambda b, h, i, j: i // 8 == j // 8)
    assert_rows_near(out, want)
    gradients = (torch.autograd.grad(x.square().sum(), qkv) for x in (out, want))
    torch.testing.assert_close(*gradients, rtol=0.03, atol=0.06)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["plain", "own positions", "qv apart", "qv adjacent"])
def test_a_step_over_pages(fa3, device, form, causal):
    held, asked, added = [20, 3], [2, 4], [5, 1]
    table, lengths = ints(device, [[3, 1], [0, 2]]), ints(device, held)
    latent, new = randn(device, 4, 16, 1, 320), randn(device, 6, 1, 320)
    v_cache, k_cache = (x.clone() if form == "qv apart" else x for x in latent.split([256, 64], -1))
    q, qv = randn(device, 6, 4, 64), randn(device, 6, 4, 256) if "qv" in form else None
    angles = torch.rand(32, 16, device=device) * 6
    first = lengths // 2 if form == "own positions" else lengths
    whole = latent[table.long()].flatten(1, 2).double()
    metadata = fa3.get_scheduler_metadata(2, 4, 32, 4, 1, 64, lengths, headdim_v=256, page_size=16)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, new[..., 256:], new[..., :256], qv, angles.cos(), angles.sin()),
        cache_seqlens=lengths,
        page_table=table,
        cu_seqlens_q=offsets(device, asked),
        cu_seqlens_k_new=offsets(device, added),
        max_seqlen_q=4,
        rotary_seqlens=first,
        causal=causal,
        scheduler_metadata=metadata,
        return_softmax_lse=True,
    )
    after = torch.cat([v_cache, k_cache], -1)[table.long()].flatten(1, 2)
    for b, (rows, own) in enumerate(
        zip(torch.arange(6).split(asked), new.split(added), strict=True)
    ):
        at_first, end = angles[first[b] :], held[b] + added[b]
        keys = turned(own[..., 256:], at_first[: added[b]], True)
        whole[b, held[b] : end] = torch.cat([own[..., :256], keys], -1)
        queries = turned(q[rows], at_first[: asked[b] if causal else 1], True)
        keys, values = whole[b, :end, :, 256:], whole[b, :end, :, :256]
        if qv is not None:
            queries, keys = torch.cat([qv[rows], queries], -1), whole[b, :end]
        assert_rows_near(out[rows], attend(queries, keys, values, causal=causal)[0])
    torch.testing.assert_close(after.double(), whole, rtol=2**-7, atol=1e-5)
    assert lse.shape == (4, 6)


def test_tables_that_do_not_fit_the_new_keys_are_refused(fa3):
    q, k, v = randn("cpu", 3, 2, 1, 2, 32)
    caches, angles = randn("cpu", 2, 2, 8, 2, 32), randn("cpu", 8, 16)
    step = {"k": k, "v": v, "cache_seqlens": 3}
    rotary = {"rotary_cos": angles, "rotary_sin": angles, "rotary_seqlens": ints("cpu", [1])}
    with pytest.raises(attnc.InvalidArgumentError, match=r"positions are \[1\]; .* \[2\]"):
        fa3.flash_attn_with_kvcache(q, *caches, **step, **rotary)
    packed = {"cu_seqlens_q": offsets("cpu", [1, 1]), "cu_seqlens_k_new": offsets("cpu", [0, 2])}
    with pytest.raises(attnc.InvalidArgumentError, match=r"k is \[2, 1, 2, 32\]"):
        fa3.flash_attn_with_kvcache(q[:, 0], *caches, **step, **packed)


def test_a_step_in_fp8(fa3, device):
    q, k, v = randn(device, 3, 2, 3, 2, 64, dtype=torch.float8_e4m3fn)
    caches = randn(device, 2, 2, 40, 2, 64, dtype=q.dtype)
    angles = torch.rand(40, 16, device=device) * 6
    cos, sin = (x.to(q.dtype) for x in (angles.cos(), angles.sin()))
    out = fa3.flash_attn_with_kvcache(q, *caches, k, v, None, cos, sin, 37, causal=True)
    rotate = sys.modules["flash_attn.layers.rotary"].apply_rotary_emb
    q, k = (rotate(x, cos.float(), sin.float(), True, seqlen_offsets=37) for x in (q, k))
    assert caches[0, :, 37:].float().equal(k.float()) and caches[1, :, 37:].float().equal(v.float())
    assert_rows_near(out, each(q, *caches, causal=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_combine(fa3, device, dtype):
    parts, lses = (
        torch.randn(33, 2, 5, 3, 64, device=device),
        torch.randn(33, 2, 5, 3, device=device),
    )
    lses[16:, 0] = -math.inf
    want = (lses.softmax(0)[..., None] * parts).sum(0).to(dtype)
    own = torch.empty_like(want)
    for given in None, own:
        out, lse = fa3.flash_attn_combine(parts, lses, given, dtype)
        torch.testing.assert_close((out, lse), (want, lses.logsumexp(0)))
    assert out is own
    inside = parts.view(dtype).flatten()[: own.numel()].view_as(own)
    for wrong in inside, own.as_strided(own.shape, (64, 64, 64, 1)):
        with pytest.raises(attnc.InvalidArgumentError, match="overlaps"):
            fa3.flash_attn_combine(parts, lses, wrong, dtype)
