"""The releases of each framework that attnc works with."""

import re

from attnc._errors import UnsupportedError

# The oldest, as (major, minor). Later minor releases are taken, and another major one isn't.
OLDEST = {"torch": (2, 8), "transformers": (5, 4)}
# Only these: each minor release changes what a back end must implement.
VLLM = (0, 26), (0, 36)


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def check_version(package: str, version: str) -> None:
    major, minor = OLDEST[package]
    found_major, found_minor = release(version)
    if found_major != major or found_minor < minor:
        raise ImportError(
            f"attnc.{package} needs {package} {major}.{minor} or a later {major}.x, and this is "
            f"{version}; run pip install '{package}>={major}.{minor},<{major + 1}'"
        )


def check_vllm(version: str) -> None:
    """Raises no ImportError, whose message vLLM would drop."""
    if release(version) not in VLLM:
        tested = [f"{major}.{minor}" for major, minor in VLLM]
        raise UnsupportedError(
            f"attnc's back end needs vLLM {' or '.join(tested)}, and this is {version}; run "
            f"pip install 'vllm=={tested[-1]}.*', or choose another --attention-backend"
        )
