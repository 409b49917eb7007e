"""Emitted launchers, built as their users build them."""

import ctypes
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/standalone.cu"
PREFILL = ["--causal", "--head-dim", "64"]
DECODE = ["--decode", "--head-dim", "64"]

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("g++")), reason="needs nvcc and g++"
)


@pytest.fixture
def build(run, emit, tmp_path):
    """Emits a launcher, and compiles it as its opening comment says."""

    def build(name, *flags):
        emit(tmp_path, *flags, "--launcher", "--name", name, "-o", f"{name}.cu")
        command = re.search(r"^// +(nvcc .*)", (tmp_path / f"{name}.cu").read_text(), re.MULTILINE)
        run(tmp_path, *command[1].split(), "-Xcompiler=-fPIC", "-Werror=all-warnings", f"{name}.cu")
        return f"{name}.o"

    return build


def test_two_link_with_only_cuda(run, build, tmp_path):
    objects = (
        build("attend", "--gpu", "h100", *PREFILL),
        build("other", "--gpu", "l4", "--backward"),
    )
    run(tmp_path, "nvcc", "-I.", EXAMPLE, *objects, "-o", "standalone")
    needed = run(tmp_path, "ldd", "standalone")
    assert "libc.so" in needed and not re.search("attnc|nvrtc|libcuda", needed)


def test_only_the_target_has_the_kernels(run, emit, tmp_path):
    emit(tmp_path, "--gpu", "h100", *PREFILL, "--launcher", "-o", "k.cu")
    for architecture, threads in ("90a", "1024"), ("90", "32"):
        ptx = run(tmp_path, "nvcc", f"-arch=compute_{architecture}", "-ptx", "k.cu", "-o", "-")
        assert re.search(r"attnc_probe\w*\(\)\s*\.maxntid (\d+)", ptx)[1] == threads
        assert ("wgmma" in ptx) == (architecture == "90a")
    with pytest.raises(AssertionError, match="build this file for sm_90a"):
        run(tmp_path, "nvcc", "-arch=sm_80", "-c", "k.cu")


@pytest.mark.gpu
def test_the_example(run, build, tmp_path):
    run(tmp_path, "nvcc", "-I.", EXAMPLE, build("attend", *PREFILL), "-o", "standalone")
    assert run(tmp_path, "./standalone") == "25600 of 25600 elements are right\n"


class View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("shape", ctypes.c_int64 * 8),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def prepare(library, name, *tensors):
    """Gives a function that launches on a stream. The graph must have one scalar."""
    import torch

    class Arguments(ctypes.Structure):
        _fields_ = (
            ("stamp", ctypes.c_uint64),
            ("views", View * len(tensors)),
            ("scale", ctypes.c_double),
        )

    def call(suffix, *values, gives=ctypes.c_int):
        function = getattr(library, name + suffix)
        function.restype = gives
        return function(*values)

    def check(suffix, *values):
        status = call(suffix, ctypes.byref(arguments), *values)
        assert status == 0, call("_last_error", gives=ctypes.c_char_p)

    arguments = call("_defaults", gives=Arguments)
    for n, x in enumerate(tensors):
        arguments.views[n] = View(x.data_ptr(), tuple(x.shape), (ctypes.c_int64 * 8)(*x.stride()))
    size = ctypes.c_size_t()
    check("_workspace_size", ctypes.byref(size))
    workspace = torch.full((size.value,), 0xFF, dtype=torch.uint8, device=tensors[0].device)
    return lambda stream: check(
        "", ctypes.c_void_p(workspace.data_ptr()), size, ctypes.c_void_p(stream)
    )


@pytest.mark.gpu
def test_capture_threads_splits_and_staging(run, build, tmp_path):
    torch = pytest.importorskip("torch")
    objects = build("prefill", *PREFILL), build("decode", *DECODE)
    run(tmp_path, "nvcc", "-shared", *objects, "-o", "both.so")
    library = ctypes.CDLL(str(tmp_path / "both.so"))
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 2000, 65, dtype=torch.bfloat16, device="cuda")[..., 1:]
    k = k.contiguous()  # and the others are staged
    lengths = torch.tensor([2000], dtype=torch.int32, device="cuda")
    out, last = torch.empty_like(k), torch.empty_like(k[:, :, -1:])
    prefill = prepare(library, "prefill", q, k, v, out)
    decode = prepare(library, "decode", q[:, :, -1:], k, v, lengths, last)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=True
    )

    def check():
        torch.cuda.synchronize()
        torch.testing.assert_close(out.double(), expected, atol=2e-2, rtol=1e-2)
        torch.testing.assert_close(last.double(), expected[:, :, -1:], atol=2e-3, rtol=1e-2)
        out.fill_(torch.nan)
        last.fill_(torch.nan)
        torch.cuda.synchronize()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # of the first launches
        prefill(torch.cuda.current_stream().cuda_stream)
        decode(torch.cuda.current_stream().cuda_stream)
    graph.replay()
    check()
    with ThreadPoolExecutor(2) as threads:  # which have no context yet
        list(threads.map(lambda launch: launch(None), [prefill, decode]))
    check()
