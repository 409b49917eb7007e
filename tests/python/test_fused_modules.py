"""A fused module is a module, and one inside a fused function is called as PyTorch calls it."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from attention_checks import assert_rows_near
from program_checks import Programs, attend, check_program, inputs
from torch import nn
from torch.nn.modules import module as registry
from torch.nn.utils import parametrizations, parametrize

import attnc
from attnc.torch import fuse

PROGRAMS = Programs()
program = PROGRAMS.add


class Core(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.drop = nn.Parameter(torch.randn(8, 12)), nn.Dropout(0.5)
        self.norm = nn.RMSNorm(16, 1e-6)
        self.register_buffer("scale", torch.tensor(0.25))

    def forward(self, q, k, v):
        s = q @ k.mT * self.scale + self.bias
        return self.drop(s.softmax(-1)).to(v.dtype) @ v * self.norm.weight.to(v.dtype)


@fuse
def decorated(q, k, v):
    return attend(q, k, v)


def assert_same(fused, plain, qkv):
    assert_rows_near(fused(*qkv).detach(), plain(*(x.double() for x in qkv)).detach())


def test_it_has_the_originals_names_and_tensors():
    core, parent = Core(), nn.Module()
    parent.core = fused = fuse(core)
    assert isinstance(fused, Core)
    assert list(fused.state_dict()) == list(core.state_dict())
    assert [name for name, _ in parent.named_parameters()] == ["core.bias", "core.norm.weight"]
    assert [name for name, _ in parent.named_buffers()] == ["core.scale"]
    assert [name for name, _ in parent.named_modules()] == ["", "core", "core.drop", "core.norm"]
    assert fused.bias is core.bias
    for assign in False, True:
        other = Core().eval()
        state = {f"core.{name}": x for name, x in other.state_dict().items()}
        parent.eval().load_state_dict(state, assign=assign)
        assert_same(fused, other, inputs())


def test_it_follows_train_eval_and_to(device):
    core = Core()
    fused, qkv = fuse(core), inputs(device)
    assert fused.to(device, torch.float16).eval() is fused
    assert (core.scale.dtype, core.training) == (torch.float16, False)
    fused.float()
    assert_same(fused, core, qkv)
    assert not core.train()(*qkv).equal(fused(*qkv)) and not fused(*qkv).equal(fused(*qkv))
    core.eval()
    fused.scale = torch.tensor(0.1, device=device)
    assert_same(fused, core, qkv)


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_fused_and_has_its_own_state(duplicate):
    parent, qkv = nn.ModuleDict({"core": fuse(Core().eval(), deterministic=True)}), inputs()
    parent.core.function, parent.core.owner = decorated, [parent, parent.core]
    other = duplicate(parent)
    assert other.core(*qkv).equal(parent.core(*qkv))
    assert other.core.graph(*qkv) == parent.core.graph(*qkv)
    assert other.core.owner[0] is other and other.core.owner[1] is other.core
    assert other.core.function is decorated
    other.core.scale.mul_(2)
    assert not other.core(*qkv).equal(parent.core(*qkv))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("_fuse\nFused", "Fused"), ("_fused_module\nfuse_module", "fuse_module")],
)
def test_the_names_in_saved_pickles_stay(name, expected):
    assert pickle.loads(f"cattnc.torch.{name}\n.".encode()).__name__ == expected


def test_a_fused_function_and_method_pickle():
    qkv = inputs()
    for function in fuse(attend), fuse(Core().eval().forward):
        assert pickle.loads(pickle.dumps(function))(*qkv).equal(function(*qkv))


def test_an_optimizer_trains_it():
    plain, qkv = Core().eval(), inputs()
    fused = fuse(copy.deepcopy(plain))
    for module, dtype in (plain, torch.float64), (fused, torch.bfloat16):
        optimizer = torch.optim.SGD(module.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            module(*(x.to(dtype) for x in qkv)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), atol=2e-2, rtol=2e-2)


def test_under_torch_compile():
    parent, qkv, graphs = nn.ModuleDict({"core": fuse(Core().eval())}), inputs(), []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    plain = parent.core.__wrapped__
    for function in parent.core, lambda *x: parent.core(*x), lambda *x: fuse(plain)(*x):
        torch.compiler.reset()
        out = torch.compile(function, fullgraph=True, backend=backend)(*qkv)
        assert "attnc_fuse" in graphs.pop().code
        want = parent.core(*qkv)
        assert out.equal(want)
        gradients = (torch.autograd.grad(x.sum(), parent.core.bias) for x in (out, want))
        torch.testing.assert_close(*gradients)


def test_state_under_torch_compile():
    class Annealed(nn.Module):
        step = 0

        def forward(self, q, k, v):
            self.step += 1
            return attend(q, k, v, 0.5 / self.step)

    torch.compiler.reset()
    compiled, plain, qkv = (
        torch.compile(fuse(Annealed()), backend="aot_eager"),
        Annealed(),
        inputs(),
    )
    for _ in range(3):
        assert_same(compiled, plain, qkv)


def both_ways(fuse, module):
    """As the module that is fused, and as one that a fused function calls."""
    return fuse(module), fuse(lambda *x, **options: module(*x, **options))


@program
def overridden_call(fuse, *qkv):
    class Halved(Core):
        def __call__(self, q, k, v):
            return super().__call__(q / 2, k, v) * self.gain

    class OnlyCall(nn.Module):
        def __call__(self, q, k, v):
            return attend(q, k, v, self.gain / 10)

    for module in Halved().eval(), OnlyCall():
        for module.gain in 2, 3:
            yield from (function(*qkv) for function in both_ways(fuse, module))


@program
def forward_of_the_instance(fuse, *qkv):
    core = Core()
    core.forward = lambda q, k, v: attend(q, k, v, 0.1)
    yield from (function(*qkv) for function in both_ways(fuse, core))


@program
def forward_hooks(fuse, q, k, v):
    core, seen = Core().eval(), []
    functions = both_ways(fuse, core)
    for register in (
        lambda: core.register_forward_hook(lambda m, args, out: out * 2),
        lambda: core.register_forward_pre_hook(lambda m, args: (args[0] / 2, args[1])),
        lambda: core.register_forward_pre_hook(
            lambda m, args, named: (args, {"v": -named["v"]}), with_kwargs=True
        ),
        lambda: core.drop.register_forward_hook(lambda m, args, out: seen.append(out.shape)),
        lambda: core.drop.register_forward_pre_hook(lambda m, args: args[0] / 2),
        lambda: registry.register_module_forward_hook(
            lambda m, args, out: out * 3 if isinstance(m, nn.Dropout) else None
        ),
    ):
        yield from (function(q, k, v=v) for function in functions)
        with register():
            yield from (function(q, k, v=v) for function in functions * 2)
    yield seen


@program
def parametrization(fuse, *qkv):
    core = Core().eval()
    functions = both_ways(fuse, core)
    parametrize.register_parametrization(core, "bias", nn.Softplus())
    for _ in range(2):
        yield from (function(*qkv) for function in functions)
        core.parametrizations.bias.original.data.mul_(-2)
    yield copy.deepcopy(fuse(core))(*qkv)
    fused = fuse(Core().eval())
    parametrize.register_parametrization(fused, "bias", nn.Tanh())
    yield from (module(*qkv) for module in (fused, copy.deepcopy(fused)))


@program
def parametrization_with_state(fuse, *qkv):
    core = parametrizations.spectral_norm(Core(), "bias")
    core.drop.eval()
    core.parametrizations.bias[0]._v.normal_()
    for function in both_ways(fuse, core) * 2:
        yield function(*qkv)
    yield core.parametrizations.bias[0]._u.tolist()


@program
def fused_module_inside_a_fused_function(fuse, *qkv):
    inner = fuse(Core().eval())
    yield fuse(lambda q, k, v: 2 * inner(q, k, v))(*qkv)
    yield fuse(inner)(*qkv)


@program
def members_named_as_attncs(fuse, *qkv):
    class Graphs(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("graph", torch.rand(8, 12))

        def forward(self, q, k, v):
            return attend(q, k, v, self.graph.to(q.dtype) / 2)

    yield fuse(Graphs())(*qkv)


class Plain(nn.Module):
    def forward(self, q, k, v=None):
        return attend(q, k, k if v is None else v)


@program
def a_forward_that_is_wrapped_later(fuse, q, k, v):
    module = fuse(Plain())
    inner = module.forward
    module.forward = lambda *args: inner(*args) * 2
    yield module(q, k, v)
    module.forward = inner
    yield module(q, k, v)


@program
def the_signature_of_forward(fuse, q, k, v):
    yield inspect.signature(fuse(Plain()).forward)


@program
def a_shallow_copy(fuse, q, k, v):
    module = fuse(Plain())
    other = copy.copy(module).eval()
    yield from (module.training, type(other) is type(module), other(q, k, v))


@program
def its_own_members_come_before_attncs(fuse, q, k, v):
    class OnGraph(Plain):
        def save(self):
            return "its own"

    module = OnGraph()
    module.register_buffer("graph", torch.eye(3))
    yield from (fuse(module).graph, fuse(module).save())


@program
def a_slice_of_a_sequence(fuse, q, k, v):
    class Own(nn.Module):
        def forward(self, x):
            return attend(x, x, x)

    module = fuse(nn.Sequential(nn.Tanh(), Own(), nn.ReLU()))
    yield from (module(q), module[:2](q))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check_program(PROGRAMS[name])


def test_its_own_hooks_see_real_tensors():
    fused, qkv, seen = fuse(Core().eval()), [x.requires_grad_() for x in inputs()], []
    fused.register_forward_hook(lambda m, args, out: seen.append(out))
    fused.register_full_backward_hook(lambda m, given, upstream: tuple(x * 0 for x in given))
    fused.bias.register_hook(torch.ones_like)
    out = fused(*qkv)
    out.sum().backward()
    assert seen[0].equal(out) and not qkv[0].grad.any() and (fused.bias.grad == 1).all()


@pytest.mark.parametrize(
    "register",
    [
        lambda core: core.drop.register_full_backward_hook(lambda *_: None),
        lambda core: core.drop.register_full_backward_pre_hook(lambda *_: None),
        lambda core: registry.register_module_full_backward_pre_hook(lambda *_: None),
    ],
)
def test_backward_hooks_inside_are_refused(register):
    fused, qkv = fuse(Core().eval()), inputs()
    fused(*qkv)
    with register(fused), pytest.raises(attnc.UnsupportedError, match="backward hooks"):
        fused(*qkv)


def test_the_saved_graph_is_the_whole_call(tmp_path):
    fused, qkv = fuse(Core().eval()), inputs()
    fused.register_forward_hook(lambda m, args, out: out * 1.75)
    fused.save(tmp_path / "core.mlir", *qkv)
    assert "1.75" in (tmp_path / "core.mlir").read_text()
