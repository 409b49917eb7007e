"""What `pytest --simulate` changes, so that GPU tests run their kernels on the simulator."""

import ctypes
import os
from pathlib import Path

import pytest

# With so few SMs, a small problem gives each persistent block several work items.
CARD = "NVIDIA H100,90,3,227,50,2619"


def environment(build_dir: Path) -> dict[str, str]:
    """For a process that is yet to start."""
    folders = filter(None, [str(build_dir / "tests/mock"), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(folders),
        "ATTNC_NVRTC": str(build_dir / "tests/simulator"),
        "MOCK_CARD": os.environ.get("MOCK_CARD", CARD),
    }


class Simulator:
    def __init__(self, build_dir: Path) -> None:
        os.environ.update(environment(build_dir))
        self._driver = ctypes.CDLL(str(build_dir / "tests/mock/libcuda.so.1"))
        self._driver.simulatorAllow.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self._driver.simulatorForbid.argtypes = (ctypes.c_void_p,)

    def take_cpu_tensors(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """Has attnc.torch take CPU tensors for a GPU's."""
        import torch

        from attnc import _library as c
        from attnc.torch._eager.launcher import Launcher

        def launch(launcher: Launcher, addresses: list[int]) -> list[torch.Tensor]:
            results = [torch.empty_strided(*x[:2], dtype=x[2]) for x in launcher.outputs]
            addresses = [*addresses, *(result.data_ptr() for result in results)]
            for result in results:
                result.untyped_storage().fill_(0xFF)
            packed = launcher._pack(*addresses)
            size = launcher._call.workspace_size(packed)
            workspace = torch.full((size + 256,), 0xFF, dtype=torch.uint8)
            start = workspace.data_ptr() + -workspace.data_ptr() % 256
            spans = [(start, size)]
            for address, (dtype, (shape, strides)) in zip(addresses, launcher.tensors, strict=True):
                last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
                spans.append((address, 0 if 0 in shape else (last + 1) * dtype.itemsize))
            for span in spans:
                self._driver.simulatorAllow(*span)
            try:
                c.check(c.library.attnc_call_launch(launcher._call.pointer, packed, start, size, 0))
            finally:
                for address, _ in spans:
                    self._driver.simulatorForbid(address)
            return results

        monkeypatch.setattr(c, "DEVICE_CPU", c.DEVICE_CUDA)
        monkeypatch.setattr(Launcher, "_run_on_cpu", launch)

    def hide_torchs_cuda(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """PyTorch's own kernels, streams and graphs can't run here."""
        import torch

        for name in "_lazy_init", "CUDAGraph":
            monkeypatch.setattr(torch.cuda, name, lambda: pytest.skip("needs a real GPU"))
