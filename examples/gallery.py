"""Attention variants from real models, in plain PyTorch. `fuse` compiles each as it stands.

    PYTHONPATH=build/python python examples/gallery.py [NAME...]

runs them on the GPU, or else on the interpreter, and compares each with PyTorch in float64.
Tensors are [batch, heads, length, size]. The layers that choose their own keys do that in PyTorch,
and fuse their attention.
"""

import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from attnc.torch import fuse

Variant = Callable[..., Tensor]
Compiler = Callable[[Variant], Variant]


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / math.sqrt(q.shape[-1])


def positions(s: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each score's query, and of its key."""
    i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return i[:, None], j


def causal(s: Tensor) -> Tensor:
    i, j = positions(s)
    return s.masked_fill(j > i, -math.inf)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def llama(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding and grouped heads."""
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def gpt_j(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of neighbouring columns, on the first part of each head."""

    def turn(x: Tensor) -> Tensor:
        part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        swapped = torch.stack((-part[..., 1::2], part[..., ::2]), dim=-1).flatten(-2)
        return torch.cat((part * cos + swapped * sin, rest), dim=-1)

    return causal(scores(turn(q), turn(k))).softmax(-1) @ v


def mistral(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """A sliding window."""
    s = scores(q, k)
    i, j = positions(s)
    return s.masked_fill((j > i) | (i - j >= window), -math.inf).softmax(-1) @ v


def gemma_2(q: Tensor, k: Tensor, v: Tensor, cap: float) -> Tensor:
    """A soft cap on the scores."""
    return causal(cap * torch.tanh(scores(q, k) / cap)).softmax(-1) @ v


def gpt_oss(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    """A learned sink for each head, which takes weight and has no value."""
    s = causal(scores(q, k))
    extra = sinks.view(1, -1, 1, 1).expand(*s.shape[:-1], 1)
    return torch.cat((s, extra), dim=-1).softmax(-1)[..., :-1] @ v


def bloom(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """ALiBi: a penalty on distance, with a slope for each head."""
    s, heads = scores(q, k), q.shape[1]
    i, j = positions(s)
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=q.device) / heads)
    return causal(s + slopes[:, None, None] * (j - i)).softmax(-1).to(v.dtype) @ v


def t5(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """A learned bias for each of 32 buckets of distance, which widen from 8 keys away."""
    s = scores(q, k)
    i, j = positions(s)
    distance = (j - i).abs()
    far = 8 + (torch.log2(distance.clamp(min=8) / 8) * 2 + 1e-3).long()
    bucket = 16 * (j > i) + torch.where(distance < 8, distance, far.clamp(max=15))
    return (s + table[bucket].permute(2, 0, 1)).softmax(-1) @ v


def qwen3_next(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
    """RMS norm on queries and keys, and a gate on the output."""
    q, k = (F.rms_norm(x, x.shape[-1:], weight, eps=1e-6) for x in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True) * gate.sigmoid()


def paligemma(q: Tensor, k: Tensor, v: Tensor, prefix: Tensor) -> Tensor:
    """Every token sees the image and the prompt, and the rest is causal."""
    s = scores(q, k)
    i, j = positions(s)
    visible = (j <= i) | (j < prefix[:, None, None, None])
    return torch.where(visible, s, -math.inf).softmax(-1) @ v


def packed_documents(q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
    """Llama 3's training mask: no token sees another document in its sequence."""
    apart = document[:, None, :, None] != document[:, None, None, :]
    return causal(scores(q, k).masked_fill(apart, -math.inf)).softmax(-1) @ v


def diff_transformer(q: Tensor, k: Tensor, v: Tensor, strength: float) -> Tensor:
    """The difference of two attention maps, then a norm."""
    first, second = (
        causal(scores(a, b)).softmax(-1)
        for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
    )
    return F.rms_norm((first - strength * second) @ v, v.shape[-1:], eps=1e-5)


def sigmoid_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """No softmax: each weight stands alone."""
    return causal(scores(q, k) - 5).sigmoid() @ v


def moba_chosen(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    """Each query sees its own block of 64 keys, and a few that a router chose."""
    s = scores(q, k)
    i, j = positions(s)
    listed = (chosen[..., None, :] == (j // 64)[:, None]).any(-1)
    return causal(s.masked_fill(~(listed | (i // 64 == j // 64)), -math.inf)).softmax(-1) @ v


def deepseek_v4(
    q: Tensor, recent: Tensor, compressed: Tensor, chosen: Tensor, sinks: Tensor
) -> Tensor:
    """One softmax over a window of 32 keys, each query's chosen compressed ones, and a sink.

    `q` is [queries, heads, size], keys are their own values, and -1 pads a list.
    """
    window = torch.arange(len(q), device=q.device)[:, None] - torch.arange(32, device=q.device)
    rows = torch.cat([recent[window.clamp(min=0)], compressed[chosen.clamp(min=0)]], 1)
    s = scores(q, rows).masked_fill(torch.cat([window, chosen], 1)[:, None] < 0, -math.inf)
    return torch.cat([s, sinks[:, None].expand(len(q), -1, 1)], -1).softmax(-1)[..., :-1] @ rows


def nsa_selected(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    """NSA's selected branch by indexing, with blocks of 4 keys. `q` is [queries, heads, size]."""
    j = (4 * chosen[..., None] + torch.arange(4, device=q.device)).flatten(1)
    later = j > torch.arange(len(q), device=q.device)[:, None]
    return scores(q, k[j]).masked_fill(later[:, None], -math.inf).softmax(-1) @ v[j]


def top_k(q: Tensor, k: Tensor, v: Tensor, count: int) -> Tensor:
    """Explicit sparse attention: each query keeps its best keys."""
    s = scores(q, k)
    return s.masked_fill(s < s.topk(count).values[..., -1:], -math.inf).softmax(-1) @ v


def deepseek_v32(
    q: Tensor, latents: Tensor, index_q: Tensor, index_k: Tensor, weights: Tensor
) -> Tensor:
    """DeepSeek's whole sparse attention: an indexer chooses 32 keys, and MLA attends to those.

    Both kinds of query are [queries, heads, size], and `weights` has one for each of the indexer's.
    """
    index = ((index_q @ index_k.T).float().relu() * weights[..., None]).sum(1)
    chosen = causal(index).topk(32, sorted=False).indices
    later = chosen > torch.arange(len(q), device=q.device)[:, None]  # early queries see fewer
    rows = latents[chosen]
    return scores(q, rows).masked_fill(later[:, None], -math.inf).softmax(-1) @ rows[..., :48]


def moba(compiled: Compiler, q: Tensor, k: Tensor, v: Tensor, count: int) -> Tensor:
    """Each query of each head chooses the earlier blocks whose mean keys it scores highest."""
    with torch.no_grad():
        gates = q.float() @ k.float().unfold(2, 64, 64).mean(-1).mT
        i, block = positions(gates)
        chosen = gates.masked_fill(block >= i // 64, -math.inf).topk(count).indices
    return compiled(moba_chosen)(q, k, v, chosen)


# NSA compresses runs of keys that overlap by half, selects blocks, and has a window.
RUN, STRIDE, BLOCK, WINDOW = 16, 8, 32, 64


def ended(s: Tensor) -> Tensor:
    """Whether each run of keys ends at or before each query."""
    i, run = positions(s)
    return run * STRIDE + RUN - 1 <= i


def nsa_compressed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    visible = ended(q.new_zeros(q.shape[2], k.shape[2]))
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


def nsa_blocks(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor) -> Tensor:
    """`chosen` is [batch, KV heads, length, count]. Its blocks are gathered, with no mask."""
    blocks = chosen.new_zeros(*chosen.shape[:3], -(-k.shape[2] // BLOCK), dtype=torch.bool)
    visible = blocks.scatter(3, chosen, True).repeat_interleave(BLOCK, 3)[..., : k.shape[2]]
    k, v, visible = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v, visible))
    return causal(scores(q, k).masked_fill(~visible, -math.inf)).softmax(-1) @ v


def nsa_window(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return mistral(q, k, v, WINDOW)


@torch.no_grad()
def nsa_choice(q: Tensor, runs: Tensor, count: int) -> Tensor:
    """A block earns the weights that a group of heads gives to the runs that overlap it."""
    s = scores(q.float().unflatten(1, (runs.shape[1], -1)), runs[:, :, None])
    weights = s.masked_fill(~ended(s), -math.inf).softmax(-1).nan_to_num().sum(2)
    i, run = positions(s)
    first, block = run[:, None] * STRIDE, torch.arange(-(-len(i) // BLOCK), device=q.device)
    overlap = (first + RUN).minimum((block + 1) * BLOCK) - first.maximum(block * BLOCK)
    merit = weights @ overlap.clamp(min=0).float()
    merit = merit.masked_fill((block == 0) | (block >= i // BLOCK - 1), math.inf)  # always chosen
    return merit.masked_fill(block > i // BLOCK, -math.inf).topk(count).indices


def nsa(
    compiled: Compiler, q: Tensor, k: Tensor, v: Tensor, pooling: Tensor, gates: Tensor, count: int
) -> Tensor:
    """Native sparse attention. `k`, `v` and `gates` have a first axis for its three branches.

    `pooling` is [2, RUN], the learned weights that compress a run of keys, and one of values.
    """
    keys, values = (
        x[0].float().unfold(2, RUN, STRIDE) @ weights.float()
        for x, weights in zip((k, v), pooling, strict=True)
    )
    branches = (
        compiled(nsa_compressed)(q, keys.to(q.dtype), values.to(q.dtype)),
        compiled(nsa_blocks)(q, k[1], v[1], nsa_choice(q, keys, count)),
        compiled(nsa_window)(q, k[2], v[2]),
    )
    return (gates.sigmoid() * torch.stack(branches)).sum(0)


def layers(device: str, length: int = 300) -> dict[Variant, list[object]]:
    """Random arguments for each layer that chooses its own keys, after the first."""

    def randn(*shape: int) -> Tensor:
        return torch.randn(*shape, device=device).bfloat16()

    q, k, v = randn(1, 8, length, 64), randn(3, 1, 2, length, 64), randn(3, 1, 2, length, 64)
    return {
        moba: [q[:, :2], k[0], v[0], 2],
        nsa: [q, k, v, randn(2, RUN) / 4, randn(3, 1, 8, length, 1), 4],
    }


def examples(device: str, length: int = 300) -> dict[Variant, list[object]]:
    """Random arguments for each variant."""

    def randn(*shape: int) -> Tensor:
        return torch.randn(*shape, device=device).bfloat16()

    q, k, v, gate = (randn(2, 4, length, 64) for _ in range(4))
    angles = torch.arange(length)[:, None] * 1e4 ** -torch.linspace(0, 1, 32)
    halves, pairs = angles.repeat(1, 2), angles[:, :16].repeat_interleave(2, -1)
    starts = torch.rand(2, length, device=device) < 0.02
    tokens, lists = q[0].transpose(0, 1), torch.randint(76, (length, 12), device=device)
    blocks = F.pad(lists % (length // 4), (1, 0))  # every query may see the first
    return {
        llama: [q, k[:, :2], v[:, :2], halves.cos().to(q), halves.sin().to(q)],
        gpt_j: [q, k, v, pairs.cos().to(q), pairs.sin().to(q)],
        mistral: [q, k, v, 100],
        gemma_2: [q, k, v, 2.5],
        gpt_oss: [q, k, v, randn(4) + 3],
        bloom: [q, k, v],
        t5: [q, k, v, randn(32, 4)],
        qwen3_next: [q, k, v, 1 + randn(64) / 8, gate],
        paligemma: [q, k, v, torch.tensor([40, 170], device=device)],
        packed_documents: [q, k, v, starts.cumsum(1)],
        diff_transformer: [q, k, v, 0.3],
        sigmoid_attention: [q, k, v],
        moba_chosen: [q, k, v, torch.randint(length // 64, (2, 4, length, 2), device=device)],
        deepseek_v4: [tokens, k[0, 0], k[0, 1, :75], lists - 1, randn(4)],
        nsa_selected: [tokens, k[0, 0], v[0, 0], blocks],
        top_k: [q, k, v, 16],
        deepseek_v32: [tokens, k[0, 0], randn(length, 16, 64), k[1, 0], randn(length, 16)],
    }


def main(names: list[str]) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    whole = layers(device)
    variants = examples(device) | whole
    known = {variant.__name__: variant for variant in variants}
    for name in names or known:
        if name not in known:
            sys.exit(f"there is no variant '{name}'; the variants are {', '.join(known)}")
        variant = known[name]
        given = variants[variant]
        exact = [
            x.double() if isinstance(x, Tensor) and x.is_floating_point() else x for x in given
        ]
        if variant in whole:
            got, wanted = variant(fuse, *given), variant(lambda plain: plain, *exact)
        else:
            got, wanted = fuse(variant)(*given), variant(*exact)
        print(f"{name:20} relative error {(got - wanted).norm() / wanted.norm():.1e}")


if __name__ == "__main__":
    main(sys.argv[1:])
