"""Finds libattnc.so: inside the package when it is installed, and beside it in a build folder."""

import ctypes
import os

_PACKAGE = os.path.dirname(os.path.realpath(__file__))


def prefix() -> str:
    """The folder that holds attnc's bin/ and lib/."""
    if os.path.isdir(os.path.join(_PACKAGE, "lib")):
        return _PACKAGE
    return os.path.dirname(os.path.dirname(_PACKAGE))


def open_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(os.path.join(prefix(), "lib", "libattnc.so"))
    except OSError as error:
        raise ImportError(
            f"can't load attnc's library ({error}); install attnc with pip, or run "
            "`tools/dev build` and put build/python on PYTHONPATH"
        ) from error
