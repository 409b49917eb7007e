"""The forward pass on FP8 codes and with INT8 products, against peers that stay in bf16."""

import math
from functools import partial

import torch
from measuring import Call, is_right, peer, race, random_heads
from tables import Figures, summarize, tabulate
from torch import Tensor

# The contender, which is also its column, and the relative error that it may have.
TOLERANCES = {"attnc": 4e-2, "int8_qk": 2e-2}
CASES = {
    f"d{dim}-s{seq}-{'causal' if causal else 'full'}": (
        ("attnc", (16384 // seq, 2048 // dim, seq, dim), causal)
    )
    for dim in (128, 256)
    for seq in (4096, 16384)
    for causal in (False, True)
} | {
    "int8-d128-full": ("int8_qk", (4, 16, 4096, 128), False),
    "int8-d128-causal": ("int8_qk", (1, 16, 16384, 128), True),
}


def _quantized(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The e4m3 codes of [batch, heads, seq, dim], and a descale for each batch and head."""
    descale = tensor.abs().amax((2, 3)).float() / torch.finfo(torch.float8_e4m3fn).max
    return (tensor / descale[..., None, None]).to(torch.float8_e4m3fn), descale


def _contender(name: str, tensors: list[Tensor], causal: bool) -> tuple[Call, list[Tensor]]:
    """The call, and the numbers that its inputs stand for."""
    from attnc.torch import flash_attn_func

    if name == "int8_qk":
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return partial(flash_attn_func, q, k, v, causal=causal, int8_qk=True), tensors
    pairs = [_quantized(x) for x in tensors]
    q, k, v = (codes.transpose(1, 2) for codes, _ in pairs)
    dq, dk, dv = (descale for _, descale in pairs)
    call = partial(
        flash_attn_func, q, k, v, causal=causal, q_descale=dq, k_descale=dk, v_descale=dv
    )
    return call, [codes.double() * descale[..., None, None] for codes, descale in pairs]


def _measure(
    name: str, shape: tuple[int, int, int, int], causal: bool, peers: list[str]
) -> dict[str, float]:
    """TFLOP/s, with the pre-passes counted. attnc's are NaN if its result is wrong."""
    q, k, v = (random_heads(*shape) for _ in range(3))
    call, (exact_q, exact_k, exact_v) = _contender(name, [q, k, v], causal)
    calls = {name: call} | {rival: partial(peer, rival, q, k, v, causal) for rival in peers}
    flops = 4 * math.prod(shape) * shape[2] / (2 if causal else 1)
    rates = {who: flops / seconds / 1e12 for who, seconds in race(calls).items()}
    if not is_right(call().transpose(1, 2), exact_q, exact_k, exact_v, causal, TOLERANCES[name]):
        rates[name] = math.nan
    return rates


def forward(patterns: list[str], peers: list[str]) -> Figures:
    cases = {
        label: partial(_measure, name, shape, causal, peers)
        for label, (name, shape, causal) in CASES.items()
    }
    figures = tabulate(cases, patterns, [*TOLERANCES, *peers])
    for name in TOLERANCES:
        summarize(figures, name, "cudnn")
    return figures
