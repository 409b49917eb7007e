"""The back end takes PyTorch's SDPA on jagged tensors, or says why it doesn't."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from attention_checks import randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nested._internal import sdpa as nested_sdpa
from torch.nn.attention import SDPBackend

import attnc.torch as at


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """On the CPU, PyTorch reads the offsets, so that Dynamo would break the graph at the call."""
    monkeypatch.setattr(nested_sdpa, "_select_sdp_backend", lambda *_: SDPBackend.FLASH_ATTENTION)
    torch.compiler.reset()
    at.compile_report(clear=True)


def jagged(rows, lengths):
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=rows.device)
    limits = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}
    return torch.nested.nested_tensor_from_jagged(rows, offsets, **limits)


def layer(x):
    q, k, v = ((x * n).unflatten(-1, (2, 16)).transpose(1, 2) for n in (0.5, 1, 2))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    return out.transpose(1, 2).flatten(-2) + x


def test_one_graph_serves_all_lengths(device):
    rest = CompileCounterWithBackend("aot_eager")
    options = {"backend": rest, "strict": True}
    fast = torch.compile(layer, backend="attnc", options=options, fullgraph=True, dynamic=True)
    for lengths in (3, 9, 5), (70, 2, 11), (70, 2, 11), (11, 70, 2):
        rows = randn(device, sum(lengths), 32).requires_grad_()
        got = fast(jagged(rows, lengths)).values()
        want = torch.cat([layer(x[None].float())[0] for x in rows.split(lengths)])
        gradients = [torch.autograd.grad(x.float().sum(), rows)[0] for x in (got, want)]
        torch.testing.assert_close(got.float(), want, atol=0.06, rtol=0.02)
        torch.testing.assert_close(*gradients, atol=0.1, rtol=0.03)
    assert [x.taken for x in at.compile_report()] == [True] and rest.frame_count == 1


def test_attention_across_the_heads_of_each_token_is_left():
    def across(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = jagged(randn("cpu", 9, 4, 16), (4, 5))
    fast = torch.compile(across, backend="attnc", options={"backend": "aot_eager"})
    torch.testing.assert_close(fast(x).values(), across(x).values())
    [finding] = at.compile_report()
    assert not finding.taken and "[batch, heads, jagged, size]" in finding.reason
