"""A fused function beside the plain one, and the small things that people write in one."""

import os
import subprocess
import sys

import pytest
import torch
from attention_checks import randn

import attnc
import attnc.torch as at


def attend(q, k, v):
    i = torch.arange(q.shape[2])
    return (q @ k.mT / 4).masked_fill(i > i[:, None], -torch.inf).softmax(-1) @ v


def test_check_covers_results_arguments_and_captured_tensors(device):
    q, k, v = randn(device, 3, 1, 2, 20, 16)
    gain = torch.rand(2, 1, 1, device=device, dtype=q.dtype, requires_grad=True)
    errors = at.fuse(lambda q, k, v: attend(q, k, v) * gain).check(q.requires_grad_(), k, v)
    assert len(errors) == 3 and 0 < errors["result 0"] < 0.01
    assert 0 < errors["gradient of argument 0"] < 0.03 and gain.grad is q.grad is None


def test_check_names_what_differs():
    class Counting:
        calls = 0

        def __call__(self, q, k, v):
            self.calls += 1
            return attend(q, k, v) * self.calls

    with pytest.raises(AssertionError, match=r"result 0 by 0\.5"):
        at.fuse(Counting()).check(*randn("cpu", 3, 1, 2, 20, 16))


def test_explain_gives_the_report(monkeypatch):
    monkeypatch.setenv("ATTNC_GPU", "a100")
    report = at.fuse(attend).explain(*randn("cpu", 3, 1, 2, 300, 16))
    assert "a100" in report.lower() and "blockM" in report


def test_one_variable_runs_everything_plainly():
    code = """import torch, attnc.torch as at
x = torch.ones(3)
assert at.fuse(torch.cumsum)(x, 0).tolist() == [1, 2, 3]
assert at.fuse(torch.nn.Linear(3, 2))(x).shape == (2,)"""
    plain = os.environ | {"ATTNC_FUSE": "0"}
    assert subprocess.run([sys.executable, "-c", code], env=plain).returncode == 0


def test_assertions_and_output_sizes_are_honoured():
    @at.fuse
    def grouped(q, k, v, heads):
        torch._assert(q.shape[2] < 30, "too long")
        return attend(q, *(x.repeat_interleave(2, 1, output_size=heads) for x in (k, v)))

    q, (k, v) = randn("cpu", 1, 4, 40, 16), randn("cpu", 2, 1, 2, 40, 16)
    short = [x[:, :, :20] for x in (q, k, v)]
    assert grouped.check(*short, 4)["result 0"] < 0.01
    with pytest.raises(AssertionError, match="too long"):
        grouped(q, k, v, 4)
    with pytest.raises(attnc.InvalidArgumentError, match="output_size"):
        grouped(*short, 6)


def test_one_result_in_several_forms(device):
    @at.fuse
    def forms(q, k, v):
        out = attend(q, k, v)
        return out, out.clone(), out.transpose(1, 2)

    q, k, v = (x.clone().requires_grad_() for x in randn(device, 3, 2, 2, 20, 16))
    assert len(forms.check(q, k, v)) == 6
    first, second, _ = forms(q, k, v)
    assert first.data_ptr() != second.data_ptr()


def test_refusals_name_the_real_cause():
    def talking(q, k, v, mixing):
        return torch.einsum("bhij,hg->bgij", q @ k.mT, mixing).softmax(-1) @ v

    def looping(q, k, v):
        return sum(attend(*(x[:, n : n + 1] for x in (q, k, v))) for n in range(24))

    q, k, v = randn("cpu", 3, 1, 24, 9, 16)
    with pytest.raises(attnc.UnsupportedError, match="talking heads"):
        at.fuse(talking)(q, k, v, randn("cpu", 24, 24))
    with pytest.raises(attnc.UnsupportedError, match="3 tensors as 72 different slices"):
        at.fuse(looping)(q, k, v)
