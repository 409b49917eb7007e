"""Activations, norms and attention from torch.nn.functional."""

import math
from typing import Any

import torch

from attnc._ir import sizes
from attnc._ir.nodes import refusal
from attnc.torch._trace.ops import elementwise as e
from attnc.torch._trace.ops import factories, layout, products, reductions
from attnc.torch._trace.ops.dropout import dropout
from attnc.torch._trace.ops.registry import checked, op
from attnc.torch._trace.values import Value, cast, mistake, written_cast


@op("sigmoid expit")
def sigmoid(input: Value) -> Value:
    return e.div(1, e.add(1, e.exp(e.neg(e.as_float(input)))))


@op("softplus")
def softplus(input: Value, beta: Any = 1.0, threshold: Any = 20.0) -> Value:
    x = e.mul(input, beta)
    return e.where(e.compare("gt", x, threshold), input, e.div(e.log1p(e.exp(x)), beta))


@op("gelu")
def gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        inner = e.add(input, e.power(input, 3), alpha=0.044715)
        return e.mul(input, sigmoid(e.mul(inner, math.sqrt(8 / math.pi))))
    if approximate != "none":
        raise mistake(f"approximate is {approximate!r}; it must be 'none' or 'tanh'")
    step = e.function("erf", e.mul(input, math.sqrt(0.5)))
    return e.mul(e.mul(input, 0.5), e.add(step, 1))


@op("threshold _threshold")
def threshold(input: Value, threshold: Any, value: Any) -> Value:
    return e.masked_fill(input, e.compare("le", input, threshold), value)


@op("hardtanh")
def hardtanh(input: Value, min_val: Any = -1.0, max_val: Any = 1.0) -> Value:
    """Unlike `clamp`, it has no slope at its bounds."""
    raised = threshold(input, min_val, min_val)
    return e.masked_fill(raised, e.compare("ge", input, max_val), max_val)


op("relu")(lambda input: threshold(input, 0, 0))
op("relu6")(lambda input: hardtanh(input, 0, 6))
op("hardsigmoid")(lambda input: e.div(hardtanh(e.add(input, 3), 0, 6), 6))
op("softmin")(lambda input, *args, **options: reductions.softmax(e.neg(input), *args, **options))
op("silu")(lambda input: e.mul(input, sigmoid(input)))
op("mish")(lambda input: e.mul(input, e.tanh(softplus(input))))
op("softsign")(lambda input: e.div(input, e.add(e.absolute(input), 1)))
op("log_sigmoid logsigmoid")(lambda input: e.neg(softplus(e.neg(input))))


@op("leaky_relu")
def leaky_relu(input: Value, negative_slope: Any = 0.01) -> Value:
    return e.where(e.compare("gt", input, 0), input, e.mul(input, negative_slope))


@op("elu")
def elu(input: Value, alpha: Any = 1.0) -> Value:
    return e.where(e.compare("gt", input, 0), input, e.mul(e.expm1(input), alpha))


def _scaled(input: Value, shape: Any, eps: Any, weight: Value | None) -> Value:
    squares = reductions.mean(e.mul(input, input), list(range(-len(shape), 0)), keepdim=True)
    if tuple(layout.size(input)[-len(shape) :]) != tuple(shape):
        raise mistake(f"normalized_shape isn't the end of the shape {input}")
    result = e.mul(input, e.function("rsqrt", e.add(squares, eps)))
    return result if weight is None else written_cast(e.mul(result, weight), input.dtype)


@op("rms_norm")
def rms_norm(input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Value:
    default = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return _scaled(input, normalized_shape, default if eps is None else eps, weight)


@op("layer_norm")
def layer_norm(
    input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Value:
    mean = reductions.mean(input, list(range(-len(normalized_shape), 0)), keepdim=True)
    result = _scaled(e.sub(input, mean), normalized_shape, eps, weight)
    return result if bias is None else written_cast(e.add(result, bias), input.dtype)


@op("normalize")
def normalize(input: Value, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12) -> Value:
    return e.div(input, e.maximum(reductions.norm(input, p, dim, keepdim=True), eps))


@op("pad")
def pad(input: Value, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    if mode != "constant" or any(width < 0 for width in pad):
        raise refusal("only constant padding of a width from 0 up is supported")
    for n in range(len(pad) // 2):
        shape, axis = layout.size(input), input.rank - 1 - n
        before, after = (
            [factories.new_full(input, [*shape[:axis], w, *shape[axis + 1 :]], value or 0)]
            if w
            else []
            for w in pad[2 * n : 2 * n + 2]
        )
        input = layout.cat([*before, input, *after], axis)
    return input


def share_heads(query: Value, other: Value) -> Value:
    """Repeats each head of a key or value for its group of query heads."""
    ours, theirs = (sizes.example(x.shape[x.axis(-3)]) for x in (query, other))
    group = ours // theirs if theirs else 1
    if layout.size(query, -3) != layout.size(other, -3) * group:
        raise mistake(f"{theirs} heads of key or value don't divide {ours} heads of query")
    return layout.repeat_interleave(other, group, -3)


def scaled_scores(query: Value, key: Value, scale: Any) -> Value:
    scores = cast(products.matmul(query, layout.transpose(key, -2, -1)), torch.float32)
    return e.mul(scores, layout.size(query, -1) ** -0.5 if scale is None else scale)


def weighted_values(scores: Value, value: Value, dropout_p: Any) -> Value:
    weights = dropout(reductions.softmax(scores, -1), dropout_p)
    return products.matmul(cast(weights, value.dtype), value)


def masked_scores(query: Value, key: Value, mask: Value | None, causal: bool, scale: Any) -> Value:
    scores = scaled_scores(query, key, scale)
    if mask is not None:
        mask = layout.expand(mask, layout.size(scores))
        is_bias = mask.dtype != torch.bool
        scores = checked("add", scores, mask) if is_bias else e.where(mask, scores, -math.inf)
    if causal:
        visible = factories.tril(factories.full(layout.size(scores)[-2:], True))
        scores = e.where(visible, scores, -math.inf)
    return cast(scores, torch.float32)


@op("scaled_dot_product_attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = share_heads(query, key), share_heads(query, value)
    scores = masked_scores(query, key, attn_mask, is_causal, scale)
    return weighted_values(scores, value, dropout_p)
