"""torch.export takes each call, with its mods or its fused function, to another process."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from torch.nn.attention.flex_attention import create_block_mask

import attnc
import attnc.torch as at


class Core(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 9))

    def forward(self, qkv, cap):
        q, k, v = qkv.chunk(3, -1)
        length = q.shape[2]
        i = torch.arange(length, device=q.device)
        s = torch.einsum("bhid,bhjd->bhij", F.rms_norm(q, [16]), k) / math.sqrt(16)
        s = cap * (s / cap).tanh() + self.table[:, (i[:, None] - i).clamp(-4, 4) + 4] * (8 / length)
        s.masked_fill_(i > i[:, None] + length // 2, -math.inf)
        out = F.softmax(s, -1, dtype=torch.float32).to(v.dtype) @ v
        return {"out": out * torch.tensor(0.5), "none": None, "lse": s.float().logsumexp(-1)}


fused_core = at.fuse(Core.forward)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.slopes = Core(), torch.nn.Parameter(torch.rand(2))

    def forward(self, qkv):
        q, k, v = qkv.chunk(3, -1)
        reach = q.shape[2] - 3
        mods = {
            "score_mod": lambda s, b, h, i, j: s - self.slopes[h] * (i - j).abs(),
            "mask_mod": lambda b, h, i, j: i - j < reach,
        }
        fused = fused_core(self.core, qkv, 5.0)
        return (
            fused["out"],
            fused["lse"],
            at.flex_attention(q, k, v, **mods),
            at.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **mods),
            at.scaled_dot_product_attention(q, k, v, is_causal=True),
        )


def with_gradients(model, qkv):
    results, qkv = model(qkv := qkv.clone().requires_grad_()), qkv
    leaves = [qkv, *(x for _, x in sorted(model.named_parameters()))]
    return *results, *torch.autograd.grad(sum(x.float().sin().sum() for x in results), leaves)


def test_both_ways_of_exporting_at_another_length_and_in_another_process(tmp_path):
    model, qkv = Model(), randn("cpu", 2, 2, 20, 48)
    want = with_gradients(model, qkv)
    example = randn("cpu", 2, 2, 12, 48).requires_grad_()
    for strict in False, True:
        sizes = [{2: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(model, (example,), dynamic_shapes=sizes, strict=strict)
        assert not any("softmax" in str(node.target) for node in program.graph.nodes)
        torch.testing.assert_close(with_gradients(program.module(), qkv), want)
        torch.export.save(program, tmp_path / f"{strict}.pt2")
    torch.save((qkv, want[:5]), tmp_path / "case.pt")
    code = """if True:
        import torch, attnc.torch
        attnc.torch.register_ops()
        qkv, want = torch.load("case.pt")
        for name in "False.pt2", "True.pt2":
            torch.testing.assert_close(torch.export.load(name).module()(qkv), want)
    """
    package = {"PYTHONPATH": str(Path(attnc.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | package, check=True)


def exported(function, *args):
    class Caller(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    return torch.export.export(Caller(), args, strict=False).run_decompositions().module()


def test_a_fused_module():
    model, qkv = at.fuse(Core()), randn("cpu", 2, 2, 12, 48)
    program = torch.export.export(model, (qkv, 5.0), strict=False)
    assert list(program.state_dict) == ["table"]
    assert program.module()(qkv * 2, 5.0)["out"].equal(model(qkv * 2, 5.0)["out"])


def test_a_block_mask_dropout_and_autocast():
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 40, 40, "cpu", BLOCK_SIZE=16)

    @at.fuse
    def dropped(q):
        with torch.autocast("cpu", torch.float16):
            return F.dropout((q @ q.mT / 4).softmax(-1), 0.5) @ q

    def both(q):
        return at.flex_attention(q, q, q, block_mask=mask), dropped(q.float())

    q = randn("cpu", 1, 2, 40, 16)
    results = []
    for function in both, exported(both, q):
        torch.manual_seed(1)
        results.append(function(q * 2))
    torch.testing.assert_close(*results)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda s: s.cumsum(-1), r"test_export.py:\d+: cumsum: this op can't be exported"),
        (lambda s: s * s.max().item(), "can't read a tensor's contents"),
        (Reversed.apply, "an autograd.Function"),
    ],
)
def test_what_a_script_would_lose_is_refused(change, reason):
    q = randn("cpu", 1, 2, 8, 16).requires_grad_()
    with pytest.raises(attnc.UnsupportedError, match=reason):
        exported(at.fuse(lambda q: change(q @ q.mT).softmax(-1) @ q), q)


@pytest.mark.parametrize(
    "step",
    [["torch", "manual_seed", [1], {}, {}], ["method", "abs", [{"input": 0}], {"a b": 1}, {}]],
)
def test_a_script_names_only_ops_that_are_traced(step):
    from attnc.torch._compile.scripts import function_of

    with pytest.raises(attnc.InvalidArgumentError, match="export it again"):
        function_of(json.dumps([1, [step], []]))


@pytest.mark.parametrize(
    "function", [at.scaled_dot_product_attention, at.flex_attention, at.flash_attn_func]
)
def test_a_program_that_was_exported_without_gradients_trains(function):
    class Layer(torch.nn.Module):
        def forward(self, q):
            return function(q, q, q)

    q = torch.randn(2, 2, 9, 16).bfloat16()
    program = torch.export.export(Layer(), (q,)).module()
    q.requires_grad_()
    got, want = (torch.autograd.grad(f(q).sum(), q) for f in (program, Layer()))
    torch.testing.assert_close(got, want)
