"""Finds attnc's native files: inside the package if pip installed it, else in the build folder."""

import ctypes
import os
import sys


def prefix() -> str:
    """The folder that holds attnc's bin/ and lib/."""
    for folder in sys.modules["attnc"].__path__:  # an editable install has two
        if os.path.isdir(os.path.join(folder, "lib")):
            return folder
    package = os.path.dirname(os.path.realpath(__file__))
    return os.path.dirname(os.path.dirname(package))


def open_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(os.path.join(prefix(), "lib", "libattnc.so"))
    except OSError as error:
        raise ImportError(
            f"can't load attnc's library ({error}); install attnc with pip, or run "
            "`tools/dev build` and put build/python on PYTHONPATH"
        ) from error


def nvrtc_folders() -> list[str]:
    """Where NVIDIA's PyPI packages for CUDA 13 and 12 keep NVRTC, of those that are installed."""
    folders = (
        os.path.abspath(os.path.join(root, "nvidia", package, "lib"))
        for root in sys.path
        for package in ("cu13", "cuda_nvrtc")
    )
    return [folder for folder in folders if os.path.isdir(folder)]
