"""A compiler believes what an op declares: what it writes, that results are new, their strides."""

import gc
import json
import weakref

import pytest
import torch
from attention_checks import randn
from test_compile import CASES, operands, swapped
from test_flash_hook import hooked, leaves  # noqa: F401
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import attnc
import attnc.torch as at
from attnc.torch._compile.ops import ops

aten = torch.ops.aten


def needs_torch(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs PyTorch {version}")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def by_token(q, codes, new, scales, lengths):
    descales = {"k_descale": scales[0], "v_descale": scales[1]}
    return at.flash_attn_with_kvcache(q, *codes, *new, cache_seqlens=lengths, **descales)


def values_by_group(q, codes, new, scales, lengths):
    descales = {"k_descale": scales[0, 0, 0, :, 0], "v_descale": scales[1].view(2, 8, 1, 1)}
    return at.flash_attn_with_kvcache(q, *codes, *new, cache_seqlens=lengths, **descales)


def latent(q, codes, new, scales, lengths):
    caches = codes[0], codes[0, ..., :16]
    options = {"cache_seqlens": lengths, "k_descale": scales[0], "return_softmax_lse": True}
    return at.flash_attn_with_kvcache(q, *caches, new[0], **options)


def mod_reads_the_scales(q, codes, new, scales, lengths):
    options = {"cache_seqlens": lengths, "k_descale": scales[0], "v_descale": scales[1]}
    options["score_mod"] = lambda s, b, h, i, j: s + 100 * scales[0, b, j, 0, 0]
    return at.flash_attn_with_kvcache(q, *codes, *new, **options)


def appended(place):
    codes = torch.randint(-99, 99, (2, 2, 8, 1, 32), dtype=torch.int8, device=place)
    scales = torch.rand(2, 2, 8, 1, 1, device=place) / 100
    lengths = torch.tensor([3, 0], dtype=torch.int32, device=place)
    return randn(place, 2, 2, 1, 32), codes, randn(place, 2, 2, 2, 1, 32), scales, lengths


@pytest.mark.parametrize(
    ("append", "backend"),
    [(by_token, "inductor")]
    + [(x, "aot_eager") for x in (by_token, values_by_group, latent, mod_reads_the_scales)],
)
def test_a_compiled_append_keeps_the_scales_that_it_writes(place, append, backend):
    def step(q, codes, new, scales, lengths):
        codes.copy_(codes.flip(1))  # as beam search reorders them
        scales.copy_(scales.flip(1))
        return append(q, codes, new, scales, lengths), scales * 2

    ours = appended(place)
    theirs, before = [x.clone() for x in ours], ours[3].flip(1)
    got = torch.compile(step, backend=backend, fullgraph=True)(*ours)
    torch.testing.assert_close((got, ours), (step(*theirs), theirs), atol=0, rtol=0)
    assert not ours[3].equal(before)


def test_scales_at_a_dynamic_offset_are_refused():
    q, codes, new, scales, lengths = appended("cpu")
    compiled = torch.compile(by_token, backend="aot_eager", fullgraph=True, dynamic=True)
    with pytest.raises(RuntimeError, match="a view at a dynamic offset"):
        compiled(q, [x.clone() for x in codes], new, scales, lengths)


def test_autograd_learns_that_the_scales_change():
    inputs = appended("cpu")
    loss = (torch.ones((), requires_grad=True) * inputs[3]).sum()
    by_token(*inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_exported_append_writes_its_scales():
    class Step(torch.nn.Module):
        forward = staticmethod(by_token)

    ours = appended("cpu")
    theirs = [x.clone() for x in ours]
    program = torch.export.export(Step(), tuple(x.clone() for x in ours)).run_decompositions()
    torch.testing.assert_close((program.module()(*ours), ours), (by_token(*theirs), theirs))


def test_an_append_as_release_0_1_exported_it():
    """Its op declares only the caches. It runs as it did, and a compiler isn't misled."""
    given = [{"tensor": n} for n in range(5)] + [None, None, {"tensor": 5}, *[None] * 6]
    settings = ["kvcache", None, False, [-1, -1], 0.0, True, 0, None, None, False]
    scales = {"k_descale": {"tensor": 6}, "v_descale": {"tensor": 7}}
    call = json.dumps(["flash", [given, settings, 0.0, False], scales, False, None])

    def step(q, codes, new, scales, lengths):
        return ops.append_and_attend(call, [q, *new, lengths, *scales], [], *codes)[0]

    ours = appended("cpu")
    theirs = [x.clone() for x in ours]
    torch.testing.assert_close((step(*ours), ours), (by_token(*theirs), theirs))
    with pytest.raises(RuntimeError, match="export it again"):
        torch.compile(step, backend="aot_eager", fullgraph=True)(*ours)


class Checker(TorchDispatchMode):
    """Holds each of attnc's ops, and of the flash ops, to its schema and its fake results."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "attnc" and "flash" not in func.name():
            return func(*args, **kwargs)
        self.count += 1
        pairs = zip(func._schema.arguments, args, strict=False)
        read = tensors([x for declared, x in pairs if not declared.alias_info])
        before = [x.clone() for x in read]
        results = func(*args, **kwargs)
        assert all(map(torch.equal, read, before))

        real = tensors(results)
        storages = [x.untyped_storage().data_ptr() for x in real if x.numel()]
        assert len(set(storages)) == len(storages)
        assert {x.untyped_storage().data_ptr() for x in tensors(args)}.isdisjoint(storages)
        args = tree_map_only(torch.Tensor, torch.detach, args)
        with FakeTensorMode() as mode:
            fakes = tree_map_only(torch.Tensor, mode.from_tensor, args)
            fake = tensors(func(*fakes, **kwargs))
        assert list(map(layout, real)) == list(map(layout, fake))
        return results


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def layout(x):
    strides = [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.shape, x.dtype, strides, x.storage_offset()


def one_part(q, k, v, _):
    return at.merge_attention([q], [k[..., 0].mT.float()])


@at.fuse
def residual(q, k, v, x):
    out = (q @ k.mT).softmax(-1).to(v.dtype) @ v
    return out + x, out


ODD = {
    "one_part": one_part,
    "residual": lambda q, k, v, _: residual(*swapped(q, k, v, 2 * v)),
    "one_tensor": lambda q, k, v, _: at.flash_attn_func(q, q, q),
    "odd_size": lambda q, k, v, _: at.flash_attn_func(q[..., 1:21], k[..., :20], v[..., 3:8]),
    "broadcast": lambda q, k, v, _: at.scaled_dot_product_attention(q[:1], k[0], v[:, :1]),
    "no_keys": lambda q, k, v, _: at.flash_attn_func(q, k[:, :0], v[:, :0]),
    "key_weights": lambda q, k, v, _: (
        at.flash_attn_with_kvcache(q.detach(), k.detach(), v.detach(), return_key_weights=True),
        q * 1,
    ),
}


def checked(function, checker):
    def backend(graph, _):
        def run(*args):
            with checker:
                return graph(*args)

        return run

    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize("case", CASES | ODD)
def test_an_op_does_what_it_declares(place, case):
    checker = Checker()
    results = tensors(checked((CASES | ODD)[case], checker)(*operands(place, 12)))
    with checker:
        sum(x.float().sum() for x in results).backward()
    assert checker.count > 0


@pytest.mark.parametrize("append", [by_token, values_by_group, latent])
def test_an_append_does_what_it_declares(place, append):
    checker = Checker()
    checked(append, checker)(*appended(place))
    assert checker.count == 1


@needs_torch("2.11")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("value_size", [64, pytest.param(32, marks=needs_torch("2.16"))])
def test_the_flash_ops_give_the_strides_of_pytorchs_fakes(hooked, order, value_size):  # noqa: F811
    def strided(length, size):
        x = torch.empty_permuted((2, 2, length, size), order, dtype=torch.half, device=hooked)
        return x.normal_().requires_grad_()

    q, k, v = strided(8, 64), strided(12, 64), strided(12, value_size)
    with Checker() as checker:
        outs = [aten._scaled_dot_product_flash_attention(q, k, v, 0.0, x)[0] for x in (False, True)]
        rest = None, None, 8, 12, 0.0, True, False
        outs.append(aten._flash_attention_forward(*swapped(q, k, v), *rest)[0])
        sum(x.sum() for x in outs).backward()
    assert checker.count == 6


@needs_torch("2.11")
def test_compiled_code_cannot_train_without_the_slopes(hooked):  # noqa: F811
    def attend(x, slopes):
        rest = None, None, 8, 8, 0.0, False, False
        return aten._flash_attention_forward(x * 2, x * 3, x * 4, *rest, alibi_slopes=slopes)[0]

    [x], slopes = leaves(hooked, (1, 8, 2, 64)), torch.ones(2, device=hooked)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with pytest.raises(attnc.UnsupportedError, match="doesn't pass alibi_slopes"):
        compiled(x, slopes).sum().backward()
    want = at.flash_attn_func(x * 2, x * 3, x * 4, alibi_slopes=slopes)
    assert compiled(x.detach(), slopes).equal(want)


@needs_torch("2.16")
@pytest.mark.parametrize("splits", [1, 2])
def test_the_keywords_that_later_flash_ops_have(hooked, splits):  # noqa: F811
    qkv = leaves(hooked, *[(80, 2, 64)] * 3)
    offsets = torch.tensor([0, 80], dtype=torch.int32, device=hooked)
    rest = offsets, offsets, 80, 80, 0.0, False
    out, lse, *state, _ = aten._flash_attention_forward(*qkv, *rest, False, num_splits=splits)
    q, k, v = (x.double().transpose(0, 1) for x in qkv)
    scores = q @ k.mT / 8
    want = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    upstream = torch.randn_like(out), torch.randn_like(lse)
    with torch.no_grad():
        got = aten._flash_attention_backward(
            upstream[0], *qkv, out, lse, *rest, *state, grad_logsumexp=upstream[1]
        )
    wanted = *want, *torch.autograd.grad(want, qkv, upstream)
    torch.testing.assert_close((out, lse, *got), wanted, atol=0.04, rtol=0.02, check_dtype=False)
    with pytest.raises(attnc.UnsupportedError, match="block_table"):
        aten._flash_attention_forward(*qkv, *rest, False, block_table=offsets[None])


def test_an_op_keeps_no_tensor_until_a_collection(request):
    def attend(q):
        return at.flash_attn_func(q, q, q)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    compiled(randn("cpu", 1, 8, 2, 32))
    request.addfinalizer(gc.enable)
    gc.disable()
    q = randn("cpu", 1, 8, 2, 32)
    compiled(q)
    storage = weakref.ref(q.untyped_storage())
    del q
    assert storage() is None
