"""Graphs on DLPack arrays: NumPy's on the interpreter, and CuPy's on a GPU."""

import copy
import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import attnc

ROOT = Path(__file__).resolve().parents[2]
SIZE = 64
OPTIONS = {"head_size": SIZE, "dtype": "float16", "group_size": 2, "causal": True}


class Backend:
    def __init__(self, name):
        self.xp = pytest.importorskip(name)
        self.device = "cuda" if name == "cupy" else "cpu"

    def attention(self, **options):
        """All tests share one kernel unless they pass options."""
        options = OPTIONS | {"return_lse": True, "device": self.device} | options
        return attnc.compile_attention(**options)

    def inputs(self, queries=70, keys=70):
        random = np.random.default_rng(0)
        shapes = [(2, 4, queries, SIZE), (2, 2, keys, SIZE), (2, 2, keys, SIZE)]
        return [self.xp.asarray(random.standard_normal(s).astype(np.float16)) for s in shapes]


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def backend(request):
    return Backend(request.param)


@pytest.fixture
def host():
    return Backend("numpy")


@pytest.fixture
def gpu():
    return Backend("cupy")


def to_host(array):
    if isinstance(array, torch.Tensor):
        return array.double().cpu().numpy()
    return (array.get() if hasattr(array, "get") else array).astype(np.float64)


def causal(s, i, j):
    return np.where(j <= i, s, -np.inf)


def unfused(q, k, v, scale=SIZE**-0.5, change=causal):
    q, k, v = to_host(q), to_host(k).repeat(2, axis=1), to_host(v).repeat(2, axis=1)
    i, j = np.ogrid[: q.shape[2], : k.shape[2]]
    weights = np.exp(change(scale * q @ k.swapaxes(2, 3), i, j))
    total = weights.sum(axis=3)
    return weights @ v / total[..., None], np.log(total)


def assert_close(results, expected, tolerance=4e-3):
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(to_host(result), wanted, atol=tolerance, rtol=0)


def refuses(pattern):
    return pytest.raises(attnc.InvalidArgumentError, match=pattern)


class Foreign:
    """The protocol and nothing else, from a library that attnc has never heard of."""

    def __init__(self, array):
        self.array, self.requests = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.requests.append(options)
        return self.array.__dlpack__(**options)


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def printed_graph(build_dir, *flags):
    command = [build_dir / "bin/attnc", "graph", "--dtype", "f16", "--head-dim", str(SIZE), *flags]
    return subprocess.check_output(command, text=True)


def test_outputs_are_of_the_inputs_library(backend):
    q, k, v = backend.inputs()
    out, lse = backend.attention()(q, k, v)
    assert type(out) is type(lse) is backend.xp.ndarray
    assert (out.dtype, lse.dtype) == (np.float16, np.float32)
    assert_close((out, lse), unfused(q, k, v))


def test_names_scalars_and_given_outputs(backend):
    q, k, v = backend.inputs(queries=33)
    buffer = backend.xp.zeros((2, 33, 4, SIZE), np.float16)
    view = buffer.transpose(0, 2, 1, 3)
    out, lse = backend.attention()(q, v=v, k=k, scale=np.float32(0.0625), out=view, lse=None)
    assert out is view
    assert_close((buffer.transpose(0, 2, 1, 3), lse), unfused(q, k, v, scale=0.0625))


def test_views_of_any_strides(backend):
    q, k, v = backend.inputs(keys=140)
    q = backend.xp.broadcast_to(q[:1], q.shape)
    k, v = k[:, :, ::2], v[:, ::-1, 70:, ::-1]
    assert_close(backend.attention()(q, k, v), unfused(q, k, v))


def test_no_queries(backend):
    out, lse = backend.attention()(*backend.inputs(queries=0))
    assert (out.shape, lse.shape) == ((2, 4, 0, SIZE), (2, 4, 0))


def test_a_graphs_text_updates_its_cache(backend, build_dir):
    text = printed_graph(build_dir, "--heads", "4", "--kv-heads", "2", "--decode", "--append")
    decode = attnc.compile_graph(text, device=backend.device)
    assert [p.name for p in decode.parameters if p.role == "updated"] == ["k", "v"]
    q, k, v = backend.inputs(queries=1, keys=40)
    keys, values = k.copy(), v.copy()
    keys[:, :, 29:] = values[:, :, 29:] = np.nan
    lengths = backend.xp.full(2, 29, np.int32)
    out = decode(q, keys, values, k_new=k[:, :, 29:30], v_new=v[:, :, 29:30], key_lengths=lengths)
    assert (keys[:, :, :30] == k[:, :, :30]).all()
    assert_close([out], unfused(q, k[:, :, :30], v[:, :, :30], change=lambda s, i, j: s)[:1])


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"causal": "bottom-right"}, lambda s, i, j: causal(s, i + 10, j)),
        (
            {"causal": False, "window": (3, 5)},
            lambda s, i, j: causal(causal(s, i + 5, j), j + 3, i),
        ),
        ({"chunk_size": 8}, lambda s, i, j: causal(causal(s, i, j), j // 8, i // 8)),
        ({"softcap": 1.5}, lambda s, i, j: causal(1.5 * np.tanh(s / 1.5), i, j)),
        ({"scale": -(SIZE**-0.5)}, lambda s, i, j: causal(-s, i, j)),
        ({"score": "s + j / 8"}, lambda s, i, j: causal(s + j / 8, i, j)),
        ({"mask": "j % 2 == 0"}, lambda s, i, j: causal(causal(s, i, j), 0, j % 2)),
        ({"query_length": 20, "key_length": 30, "dtype": np.float16}, causal),
    ],
)
def test_options(host, options, change):
    inputs = host.inputs(queries=20, keys=30)
    assert_close(host.attention(**options)(*inputs), unfused(*inputs, change=change))


def test_parameters(host):
    kernel = host.attention(alibi=True, sinks=True, rotary="half", rotary_size=16, value_size=32)
    parameters = {p.name: p for p in kernel.parameters}
    assert " ".join(parameters) == "q k v slopes sinks cos sin out lse scale"
    assert parameters["out"][1:4] == (
        "output",
        "float16",
        ((1, "B"), (2, "H"), (1, "M"), (32, None)),
    )
    assert parameters["cos"].shape[1] == (8, None)
    assert parameters["scale"] == attnc.Parameter("scale", "scalar", "float32", (), 0.125)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorchs_tensors(host, place):
    inputs = [torch.from_numpy(x).to(place) for x in host.inputs()]
    kernel = host.attention(device=place)
    options = {"stream": torch.cuda.Stream()} if place == "cuda" else {}
    out, lse = kernel(*inputs, **options)
    for stream in options.values():
        stream.synchronize()
    assert (out.device.type, out.dtype) == (place, torch.float16)
    assert_close((out, lse), unfused(*inputs))
    with refuses("'q' can't be shared through DLPack.*detach"):
        kernel(inputs[0].requires_grad_(), *inputs[1:])


def test_bfloat16_needs_a_library_that_has_it(host):
    q, k, v = (torch.from_numpy(x).bfloat16() for x in host.inputs())
    out = host.attention(dtype=torch.bfloat16, return_lse=False)(q, k, v)
    assert out.dtype == torch.bfloat16
    assert_close([out], unfused(q, k, v)[:1], tolerance=3e-2)


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_an_unknown_library_brings_its_outputs(host, kind):
    arrays = host.inputs()
    kernel, inputs = host.attention(), [kind(x) for x in arrays]
    with refuses(r"pass a \[2, 4, 70, 64\] float16 array as out="):
        kernel(*inputs)
    out, lse = np.empty_like(arrays[0]), np.empty((2, 4, 70), np.float32)
    kernel(*inputs, out=kind(out), lse=kind(lse))
    assert_close((out, lse), unfused(*arrays))


def test_the_array_api_makes_outputs(host):
    class Standard(Foreign):
        def __array_namespace__(self):
            return np

    arrays = host.inputs()
    q = Standard(arrays[0])
    assert_close(host.attention()(q, *arrays[1:]), unfused(*arrays))
    assert q.requests == [{"max_version": (1, 1)}]  # the CPU takes no stream


def test_arrays_are_let_go(host):
    q, k, v = host.inputs()
    before = sys.getrefcount(q)
    out, _ = host.attention()(q, k, v)
    assert sys.getrefcount(q) == before
    assert sys.getrefcount(out) == 2


def test_only_written_arrays_must_be_writable(host):
    q, k, v = host.inputs()
    q.flags.writeable = False
    assert_close(host.attention()(q, k, v), unfused(q, k, v))
    with refuses("'out' is read-only"):
        host.attention()(q.copy(), k, v, out=q)


def test_producers_that_break_the_protocol(host):
    class Copying(Foreign):
        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options, copy=True)

    class Newer(Foreign):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__(**options)
            prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            contents = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
            ctypes.c_uint32.from_address(contents(capsule, b"dltensor_versioned")).value = 2
            return capsule

    class Used(Foreign):
        def __dlpack__(self, **options):
            capsule = self.array.__dlpack__()
            torch.from_dlpack(capsule)
            return capsule

    kernel, (q, k, v) = host.attention(), host.inputs()
    with refuses("'out' is exported as a copy"):
        kernel(q, k, v, out=Copying(q))
    with refuses(r"'k' came as DLPack 2\."):
        kernel(q, Newer(k), v)
    with refuses("not an unused DLPack capsule"):
        kernel(q, k, Used(v))


class Elsewhere(Foreign):
    def __init__(self, *device):
        self.__dlpack_device__ = lambda: device


BAD_CALLS = {
    "the call lacks v; the graph's inputs are q, k, v": lambda f, q, k, v: f(q, k),
    "pass outputs and scalars by name": lambda f, q, k, v: f(q, k, v, 0.5),
    "no parameter 'scael'; it has q, k, v, out, lse, scale": lambda f, *x: f(*x, scael=1),
    "'q' is given both": lambda f, q, k, v: f(q, k, v, q=q),
    "'k' is of type list": lambda f, q, k, v: f(q, [1], v),
    "scalar 'scale' is of type str": lambda f, *x: f(*x, scale="1"),
    "scalar 'scale' is -1": lambda f, *x: f(*x, scale=-1),
    r"tensor 'k' is \[2, 2, 70, 64\] f32": lambda f, q, k, v: f(q, k.astype(np.float32), v),
    r"tensor 'v' has dtype|'v'.*64": lambda f, q, k, v: f(q, k, v.astype(np.float64)),
    r"tensor 'q' is \[70, 64\]": lambda f, q, k, v: f(q[0, 0], k, v),
    r"tensor 'q' is \[\]": lambda f, q, k, v: f(q[0, 0, 0, 0, ...], k, v),
    "'k' makes N = 70": lambda f, q, k, v: f(q, k, v[:, :, :9]),
    "tensor 'lse' is": lambda f, *x: f(*x, lse=np.empty((2, 4, 9), np.float32)),
    "output 'out' overlaps": lambda f, q, k, v: f(q, k, v, out=q),
    "'v' can't be shared through DLPack": lambda f, q, k, v: f(q, k, v.astype(object)),
    "the CPU has no streams": lambda f, *x: f(*x, stream=0),
    "pass a contiguous array": lambda f, *x: f(*x, workspace=np.empty(64, np.uint8)[::2]),
    "compile it with device='cuda:1'": lambda f, q, k, v: f(Elsewhere(2, 1), k, v),
    "'k' is on cuda:0, but 'q' is on cpu": lambda f, q, k, v: f(q, Elsewhere(13, 0), v),
    "DLPack's type 10": lambda f, q, k, v: f(Elsewhere(10, 0), k, v),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(host, message):
    with refuses(message):
        BAD_CALLS[message](host.attention(), *host.inputs())


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": np.float32},
        {"causal": "up"},
        {"rotary": ["half"]},
        {"head_size": 2**64 + 64},
        {"head_size": 64.0},
        {"group_size": 0},
        {"window": 5},
        {"scale": "1"},
        {"mask": lambda i, j: j <= i},
        {"device": "gpu"},
        {"schedule": 64},
    ],
    ids=lambda option: next(iter(option)),
)
def test_bad_options(host, option):
    with refuses(f"^{next(iter(option))} is "):
        host.attention(**option)


def test_bad_graphs(host, build_dir):
    text = printed_graph(build_dir, "--heads", "4", "--kv-heads", "2")
    with pytest.raises(attnc.InvalidGraphError, match=r"graph\.mlir:\d+"):
        attnc.compile_graph(text[:200], device="cpu")
    with pytest.raises(attnc.InvalidGraphError, match=r"named 'stream'.*rename"):
        attnc.compile_graph(text.replace("%scale", "%stream"), device="cpu")
    with refuses("as a string"):
        attnc.compile_graph(Path("graph.mlir"), device="cpu")
    bare = attnc.compile_graph(re.sub(r"default = [^,}]*, ", "", text), device="cpu")
    with refuses("scalar 'scale' has no default"):
        bare(*host.inputs())


def test_the_example(backend):
    command = [sys.executable, ROOT / "examples/arrays.py", backend.xp.__name__]
    assert f"on {backend.device}: (1, 8, 200, 64)" in subprocess.check_output(command, text=True)


def test_the_manual(backend):
    page = (ROOT / "docs/arrays.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    if backend.device == "cpu":
        blocks = [block for block in blocks if "cupy" not in block]
    names = {}
    exec(compile("\n".join(blocks), "arrays.md", "exec"), names)
    assert type(names["out"]) is backend.xp.ndarray and np.isfinite(to_host(names["out"])).all()


def late_copy(cupy, array):
    """A copy that the current stream makes only after a wait, and that is NaN until then."""
    copy = cupy.full_like(array, np.nan)
    wait = "for (auto start = clock64(); clock64() - start < 100000000;) {}"
    cupy.RawKernel(f'extern "C" __global__ void spin() {{ {wait} }}', "spin")((1,), (1,), ())
    copy[...] = array
    return copy


@pytest.mark.gpu
@pytest.mark.parametrize("given", ["current", "object", "handle", "legacy"])
def test_a_launch_waits_for_its_inputs(gpu, given):
    cuda, kernel, (q, k, v) = gpu.xp.cuda, gpu.attention(), gpu.inputs()
    v = v[..., ::-1]  # is copied through the workspace
    kernel(q, k, v)
    cuda.Device().synchronize()
    producer, other = cuda.Stream(non_blocking=True), cuda.Stream(non_blocking=True)
    stream = {"current": None, "object": other, "handle": other.ptr, "legacy": 0}[given]
    with producer:
        late = late_copy(gpu.xp, q)
        results = kernel(late, k, v, stream=stream)
        assert cuda.get_current_stream().ptr == producer.ptr
    {"current": producer, "legacy": cuda.Stream.null}.get(given, other).synchronize()
    assert_close(results, unfused(q, k, v))


@pytest.mark.gpu
def test_the_callers_workspace_and_a_cuda_graph(gpu):
    cupy, kernel, (q, k, v) = gpu.xp, gpu.attention(), gpu.inputs()
    v = v[..., ::-1]
    size = kernel.workspace_size(q, k, v)
    assert size >= v.nbytes
    workspace = cupy.full(size, 255, np.uint8)
    with refuses(f"the workspace has {size - 1} bytes"):
        kernel(q, k, v, workspace=workspace[:-1])
    with refuses("'workspace' is on cpu"):
        kernel(q, k, v, workspace=np.empty(size, np.uint8))
    with refuses("stream is -1"):
        kernel(q, k, v, stream=-1)

    out, lse = kernel(q, k, v, workspace=workspace)
    foreign = Foreign(q)
    with refuses(f"pass an array of {size} bytes as workspace="):
        kernel(foreign, k, v, out=out, lse=lse)
    assert foreign.requests == [{"max_version": (1, 1), "stream": 1}]
    cupy.cuda.Device().synchronize()

    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(q, k, v, out=out, lse=lse, workspace=workspace)
        graph = stream.end_capture()
        q *= 0.5
        graph.launch(stream)
        stream.synchronize()
    assert_close((out, lse), unfused(q, k, v))


def test_negative_strides_as_cupy_exports_them():
    from attnc._arrays import dlpack

    strides = (ctypes.c_int64 * 2)((2**64 - 64) // 2, 1)
    tensor = attnc._library.Tensor(ndim=2, dtype=attnc._library.DType(2, 16, 1), strides=strides)
    assert dlpack._strides_of(tensor) == (-32, 1)


def test_a_copy_of_a_graph_outlives_it(host):
    graph, inputs = host.attention(), host.inputs(5, 5)
    expected = np.from_dlpack(graph(*inputs)[0])
    other = copy.deepcopy(graph)
    del graph
    assert (np.from_dlpack(other(*inputs)[0]) == expected).all()
