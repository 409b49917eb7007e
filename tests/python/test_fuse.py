"""Ways to spell attention, each against the same function run by PyTorch."""

import math
import subprocess

import numpy
import pytest
import torch
import torch.nn.functional as F
from attention_checks import assert_rows_near, randn, random_inputs
from variant_checks import check_fused, exact

from attnc.torch import flex_attention, fuse, scaled_dot_product_attention

INF = math.inf
CASES = {}


def case(*shapes, copies=False):
    """By default the arguments are q, k and v, whose sizes all differ."""

    def register(function):
        default = (2, 3, 40, 16), (2, 3, 70, 16), (2, 3, 70, 24)
        CASES[function.__name__] = function, shapes or default, copies
        return function

    return register


def attend(q, k, v):
    return (q @ k.mT * q.size(-1) ** -0.5).softmax(-1) @ v


@case()
def softmax_by_logsumexp(q, k, v):
    s = q @ k.transpose(2, 3) / 4
    return torch.exp(s - s.logsumexp(-1, keepdim=True)) @ v


@case()
def softmax_by_log_softmax(q, k, v):
    return F.log_softmax(torch.matmul(q * 0.25, k.mT), dim=-1).exp() @ v


@case()
def normalized_afterwards(q, k, v):
    s = q @ k.mT / 4
    e = torch.exp(s - s.max(dim=-1, keepdim=True)[0])
    return e @ v / e.sum(-1).unsqueeze(-1)


@case()
def transposed_scores(q, k, v):
    return (v.mT @ (k @ q.mT / 4).softmax(-2)).mT


@case()
def squared_relu(q, k, v):
    return F.relu(q @ k.mT / 4).square() @ v / k.shape[-2]


@case()
def clipped_probabilities(q, k, v):
    return (1.1 * (q @ k.mT / 4).softmax(-1) - 0.005).clamp(0, 1) @ v


@case()
def masked_probabilities(q, k, v):
    return (q @ k.mT / 4).softmax(-1).tril(5) @ v


@case()
def sink_in_front(q, k, v):
    return F.pad(q @ k.mT / 4, (1, 0), value=2.0).softmax(-1)[..., 1:] @ v


@case()
def additive_triangle(q, k, v):
    rows, columns = q.shape[-2], k.shape[-2]
    bias = torch.full((rows, columns), -INF, dtype=q.dtype).triu(columns - rows + 1)
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


@case()
def in_place(q, k, v):
    s = q @ k.mT
    s *= 0.25
    s.masked_fill_(torch.ones(s.shape[-2:], device=s.device).tril(3) == 0, -INF)
    s[..., 1:20:3] = -INF
    s[..., 4:, :30] += 2
    return s.softmax(-1) @ v


@case()
def assignment_under_a_mask(q, k, v):
    i, j = torch.meshgrid(torch.arange(q.shape[2]), torch.arange(k.shape[2]), indexing="ij")
    s = q @ k.adjoint() * q.new_tensor(0.25) + torch.zeros(i.shape).fill_diagonal_(2)
    s[..., j > i + 9] = -INF
    s[:, :, j == 3] = 1
    s[..., i[:, 0] == 5, :] = 0
    return q.new_empty(*q.shape[:3], v.shape[3]).copy_(F.softmin(-s, -1) @ v)


@case()
def scattered_top_scores(q, k, v):
    s = q @ k.mT / 4
    values, indices = s.topk(5)
    return torch.full_like(s, -INF).scatter(-1, indices, values).softmax(-1) @ v


@case()
def mask_from_top_indices(q, k, v):
    s = q @ k.mT / 4
    kept = torch.zeros_like(s).scatter_(-1, s.topk(5).indices, 1.0)
    return torch.where(kept > 0, s, -INF).softmax(-1) @ v


@case(copies=True)
def rarer_ops(q, k, v):
    s = F.threshold(q @ k.roll((1, 2), (2, 3)).mT / 8, -0.5, -1.0)
    turned = torch.take_along_dim(v, torch.arange(24).flip(0).view(1, 1, 1, -1), -1)
    return F.hardsigmoid(s.sinh() - s.cosh()) @ turned


@case((1, 1, 40, 16), (1, 1, 70, 16), (2, 3, 70, 24))
def values_alone_have_a_batch(q, k, v):
    return attend(q, k, v)


@case()
def kth_value(q, k, v):
    s = q @ k.mT / 4
    return torch.where(s >= s.kthvalue(60, keepdim=True).values, s, -INF).softmax(-1) @ v


@case()
def least_of_the_top(q, k, v):
    s = q @ k.mT / numpy.sqrt(q.shape[-1])
    low, high = s.topk(9).values.amin(-1, True), s.sort(descending=True)[0][..., 1, None]
    return s.masked_fill(s < low, -INF).clamp(max=high).softmax(-1) @ v


@case()
def rows_with_no_key(q, k, v):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(-3)
    s = (q @ k.mT / 4).masked_fill(~visible, -INF)
    empty = (s == -INF).all(-1, keepdim=True)
    return s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v


@case()
def rows_that_the_mask_empties(q, k, v):
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(-3)
    p = (q @ k.mT / 4).masked_fill(~visible, torch.finfo(q.dtype).min).softmax(-1)
    return torch.where(visible.any(-1, keepdim=True), p, 0) @ v


@case((2, 3, 40, 16), (2, 3, 80, 16), (2, 3, 40, 2))
def scattered_blocks(q, k, router):
    blocks = (router.abs() * 2).long().clamp(max=4)
    kept = q.new_zeros(*q.shape[:3], k.shape[2] // 16, dtype=torch.bool).scatter_(-1, blocks, True)
    return (q @ k.mT / 4).masked_fill(~kept.repeat_interleave(16, -1), -INF).softmax(-1) @ k


@case((2, 3, 50, 16), (2, 3, 50, 16), copies=True)
def angles_from_positions(q, k):
    size = q.shape[-1]
    rates = 1.0 / 10000 ** (torch.arange(0, size, 2).float() / size)
    angles = torch.outer(torch.arange(q.shape[2]).float(), rates)
    angles = torch.cat([angles, angles], -1)

    def turn(x):
        swapped = torch.cat((-x[..., size // 2 :], x[..., : size // 2]), dim=-1)
        return (x * angles.cos() + swapped * angles.sin()).to(x.dtype)

    return attend(turn(q), turn(k), k)


@case()
def squared_distance(q, k, v):
    a, b = (x.pow(2).sum(-1, keepdim=True) for x in (q, k))
    return torch.dropout(((2 * q @ k.mT - a - b.mT) / 16).softmax(-1), 0.0, train=True) @ v


@case()
def length_in_the_scale(q, k, v):
    return (q @ k.mT * (k.shape[2] / 300)).softmax(-1) @ v


@case((2, 40, 3, 16), (2, 70, 3, 16), (2, 70, 3, 24))
def einsum(q, k, v):
    p = torch.einsum("bihd,bjhd->bhij", q, k).div(4).softmax(-1)
    return torch.einsum("...hij,...jhd->...ihd", p, v).flatten(2)


@case((2, 50, 3 * 4 * 16))
def packed_in_thirds(x):
    batch, length, width = x.shape
    q, k, v = (t.view(batch, length, 4, -1).transpose(1, 2) for t in x.chunk(3, dim=-1))
    return attend(q, k, v).transpose(1, 2).contiguous().view(batch, length, width // 3)


@case((2, 50, 3 * 4 * 16))
def packed_and_unbound(x):
    q, k, v = x.unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4).unbind(0)
    return attend(q, k, v).movedim(1, 2).reshape(x.size(0), x.size(1), -1)


@case((2, 6, 40, 16), (2, 2, 70, 16), (2, 2, 70, 16))
def repeat_kv(q, k, v):
    def repeat(x):
        batch, heads, length, size = x.shape
        group = q.shape[1] // heads
        x = x[:, :, None].expand(batch, heads, group, length, size)
        return x.reshape(batch, heads * group, length, size)

    return attend(q, repeat(k), repeat(v))


@case((1, 6, 40, 16), (1, 2, 70, 16), (1, 3, 70, 16))
def repeat_interleave(q, k, v):
    return attend(q, k.repeat_interleave(3, dim=1), torch.repeat_interleave(v, 2, 1))


@case((2, 6, 40, 16), (2, 2, 70, 16), (2, 2, 70, 16))
def groups_as_an_axis(q, k, v):
    return attend(q.unflatten(1, (2, 3)), k.unsqueeze(2), v.unsqueeze(2)).flatten(1, 2)


@case((2, 6, 40, 16), (1, 1, 70, 16), (1, 1, 70, 16))
def one_key_for_all(q, k, v):
    return attend(q, k, v)


@case()
def merged_for_bmm(q, k, v):
    a, b, c = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm((torch.bmm(a, b.transpose(1, 2)) / 4).softmax(2), c).view(*q.shape[:3], -1)


@case()
def left_merged(q, k, v):
    return attend(*(x.flatten(0, 1) for x in (q, k, v)))


@case((40, 16), (70, 16), (70, 24))
def matrices(q, k, v):
    return F.softmax(q.mm(k.T) / 4, dim=1) @ v


@case((2, 2, 1, 16), (2, 2, 1, 16), (2, 2, 1, 16))
def one_token(q, k, v):
    return attend(q, k, v)


@case((2, 48, 6, 7), (2, 48, 6, 7))
def image(x, y):
    q, k = (t.view(2, 3, 16, -1).mT for t in (x, y))
    return attend(q, k, k).mT.reshape(x.shape)


@case((2, 3, 40, 16), (2, 3, 70, 16), (2, 3, 70, 24), (2, 3, 40, 8), (2, 1, 70, 8), copies=True)
def sum_of_two_products(q, k, v, q_rope, k_rope):
    return ((q @ k.mT + q_rope @ k_rope.mT) / 5).softmax(-1) @ v


@case((2, 3, 5, 16), (2, 3, 5, 16), (2, 3, 70, 16), copies=True)
def keys_joined_to_a_cache(q, k, past):
    both = torch.cat((past, k), dim=2)
    return attend(q, both, both)


@case((2, 50, 3, 16), (2, 50, 3, 16), (80, 8), (16,), copies=True)
def rotary_and_norm_before_the_transpose(q, k, angles, weight):
    turn = angles[: q.shape[1], None]

    def prepare(x):
        x = F.layer_norm(x, (16,), 1 + weight / 8)
        even, odd = x[..., 0::2], x[..., 1::2]
        pair = even * turn.cos() - odd * turn.sin(), even * turn.sin() + odd * turn.cos()
        return torch.stack(pair, -1).flatten(3).transpose(1, 2)

    return attend(prepare(q), prepare(k), k.transpose(1, 2))


@case(copies=True)
def cosine(q, k, v):
    a, b = F.normalize(q, dim=-1), k / k.norm(dim=-1, keepdim=True)
    return (4 * a @ b.mT).softmax(-1) @ v


@case((2, 4, 40, 16), (2, 4, 70, 16), (2, 2, 70, 32))
def differential_by_heads(q, k, v):
    p = (q @ k.mT / 4).softmax(-1).view(q.shape[0], -1, 2, q.shape[2], k.shape[2])
    return (p[:, :, 0] - 0.3 * p[:, :, 1]) @ v


@case((2, 3, 40, 16), (2, 3, 70, 16), (3, 3, 5))
def block_table(q, k, table):
    kept = (table > -0.5).repeat_interleave(16, -2).repeat_interleave(16, -1)
    s = (q @ k.mT / 4).masked_fill(~kept[:, : q.shape[2], : k.shape[2]], -INF)
    return s.softmax(-1).nan_to_num() @ k


@pytest.mark.parametrize("name", CASES)
def test_spelling(name):
    function, shapes, copies = CASES[name]
    args = [randn("cpu", *shape) for shape in shapes]
    assert check_fused(function, *args).is_contiguous()
    if not copies:
        text = fuse(function).graph(*args)
        operands = [
            line.split("attn.matmul ")[1] for line in text.splitlines() if "transpose_b" in line
        ]
        assert not any(line.startswith("%t") for line in operands)
        assert not any("attn.lookup" in line and "16] bf16" in line for line in text.splitlines())


@pytest.mark.parametrize("name", ["packed_in_thirds", "clipped_probabilities", "squared_relu"])
def test_spelling_on_the_gpu(cuda, name):
    function, shapes, _ = CASES[name]
    check_fused(function, *(randn(cuda, *shape) for shape in shapes))


@pytest.mark.parametrize("size", [256, 512])
def test_a_gate_on_the_widest_heads(device, size):
    def gated(q, k, v, gate):
        return (q @ k.mT / 16).softmax(-1) @ v * gate.sigmoid()

    check_fused(gated, *(randn(device, 1, 2, 150, size) for _ in range(4)))


@pytest.mark.parametrize(
    "band",
    [
        lambda ones: ones.tril().triu(-9) == 0,
        lambda ones: ones.tril() * ones.triu(-9) < 0.5,
        lambda ones: (1 - ones.tril() + ones.tril(-10)).bool(),
    ],
)
def test_mask_of_ones_and_zeros_compares_no_floats(band):
    def function(q, k, v, scale):
        hidden = band(torch.ones(q.shape[2], k.shape[2]))
        return ((q @ k.mT).masked_fill(hidden, -INF) * scale).softmax(-1) @ v

    args = *random_inputs("cpu", 1, 2, 30, 40, 16), 0.25
    check_fused(function, *args)
    text = fuse(function).graph(*args)
    assert "cmpf" not in text and "positive" in text


def test_index_against_a_fraction_compares_no_floats():
    def function(q, k, v, width):
        gap = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None]
        visible = (gap < width / 2) & (gap >= -width / 2) | (gap > k.shape[2] / 3) & (gap <= 20.5)
        return (q @ k.mT / 4).masked_fill(~visible, -INF).softmax(-1) @ v

    for width, keys in (7, 40), (8, 39), (1e9, 39), (2.5, 41):
        args = *random_inputs("cpu", 1, 2, 30, keys, 16), width
        check_fused(function, *args)
    assert "cmpf" not in fuse(function).graph(*args)


def test_nested_call_returns_its_lse():
    args = random_inputs("cpu", 1, 2, 30, 40, 16)

    def function(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True, return_lse=True)

    torch.testing.assert_close(fuse(function)(*args), function(*args))


def test_table_with_a_pending_negation():
    def function(q, k, v, bias):
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    args, angles = random_inputs("cpu", 1, 2, 30, 40, 16), torch.randn(40, dtype=torch.complex64)
    for bias in angles.imag, angles.conj().imag:
        check_fused(function, *args, bias)


def test_casts_decide_the_result_type():
    def function(q, k, v):
        p = (q.float() @ k.float().mT / 4).softmax(-1, dtype=torch.float32)
        return (p.to(v.dtype) @ v).half()

    q, k, v = random_inputs("cpu", 1, 2, 30, 40, 16)
    out = fuse(function)(q, k, v)
    assert out.dtype == torch.float16
    assert_rows_near(out.bfloat16(), attend(*map(exact, (q, k, v))))


def test_several_results():
    @fuse
    def function(q, k, v):
        s = q.float() @ k.float().mT
        return {"out": s.softmax(-1).type_as(v) @ v, "rest": (s.logsumexp(-1), None)}

    q, k, v = random_inputs("cpu", 2, 2, 30, 40, 16)
    got, s = function(q, k, v=v), exact(q) @ exact(k).mT
    assert_rows_near(got["out"], s.softmax(-1) @ exact(v))
    torch.testing.assert_close(got["rest"][0].double(), s.logsumexp(-1), rtol=1e-4, atol=1e-3)
    assert got["rest"][1] is None


def test_attncs_own_functions_inside():
    def function(q, k, v):
        first = flex_attention(q * 2, k, v, mask_mod=lambda b, h, i, j: j <= i)
        return first + scaled_dot_product_attention(q, k, v)

    q, k, v = random_inputs("cpu", 2, 2, 30, 40, 16)
    assert_rows_near(fuse(function)(q, k, v), function(q, k, v).double())


def test_autocast():
    q, k, v = random_inputs("cpu", 1, 2, 30, 40, 16)
    with torch.autocast("cpu", torch.bfloat16):
        out = fuse(attend)(q.float(), k.float(), v.float())
    assert_rows_near(out, attend(*map(exact, (q, k, v))))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm, self.drop = 4, torch.nn.RMSNorm(16, 1e-6), torch.nn.Dropout(0.1)
        self.temperature = torch.nn.Parameter(torch.rand(4, 1, 1) / 2)

    def split(self, x):
        return x.view(*x.shape[:2], self.heads, x.shape[2] // self.heads).transpose(1, 2)

    @fuse
    def forward(self, x):
        q = self.norm(self.split(x))
        return self.drop((q @ self.split(x).mT * self.temperature).softmax(-1)) @ q


@torch.no_grad()
def test_module_with_parameters():
    layer, x = Layer().eval().bfloat16(), randn("cpu", 2, 50, 64)
    for _ in range(2):
        got = layer(x)
        assert_rows_near(got, Layer.forward.__wrapped__(layer.double(), x.double()))
        layer.bfloat16().temperature.mul_(0.5)
    assert not layer.train()(x).equal(layer.eval()(x))


def test_saved_graph_has_one_scalar_for_each_number(build_dir, tmp_path):
    def function(q, k, v, cap, rank):
        s = cap * torch.tanh(q @ k.mT / cap)
        return s.masked_fill(s < s.kthvalue(rank, keepdim=True).values, -INF).softmax(-1) @ v

    path = tmp_path / "capped.mlir"
    fuse(function).save(path, *random_inputs("cpu", 1, 2, 30, 40, 16), 20.0, 5)
    assert path.read_text().count("default") == 2
    options = "--device", "cpu", "--check", "--size", "N=70", "--scalar", "cap=9"
    subprocess.run([build_dir / "bin" / "attnc", "run", path, *options], check=True)


def test_saved_graph_runs_from_the_command_line(build_dir, tmp_path):
    def windowed(q, k, v, window):
        i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return (q @ k.mT / 4).masked_fill((i - j).abs() >= window + 1, -INF).softmax(-1) @ v

    path = tmp_path / "windowed.mlir"
    fuse(windowed).save(path, *random_inputs("cpu", 2, 2, 100, 100, 16), window=20)
    text = path.read_text()
    assert "%q: [B, H, M, 16] bf16" in text and "%window: i32 {default = 20}" in text
    command = [build_dir / "bin" / "attnc", "emit", path, "--gpu", "h100"]
    assert "__global__" in subprocess.check_output(command, text=True)
    subprocess.run([command[0], "run", path, "--device", "cpu", "--check"], check=True)
