"""The exceptions that attnc raises."""


class Error(RuntimeError):
    """Any failure of attnc's. The message names the cause and the way out."""


class InvalidArgumentError(Error, ValueError):
    """A tensor, option or GPU name that is wrong."""


class InvalidGraphError(Error, ValueError):
    """A graph or schedule that doesn't parse, verify, fuse or fit the GPU."""


class UnavailableError(Error):
    """No driver, GPU or NVRTC, or one that is too old."""


class UnsupportedError(Error, NotImplementedError):
    """An option that PyTorch has and attnc lacks."""
