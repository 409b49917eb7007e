"""The releases of each framework that attnc works with."""

import re

# The oldest, as (major, minor). Later minor releases are taken, and another major one isn't.
OLDEST = {"torch": (2, 8), "transformers": (5, 4)}


def check_version(package: str, version: str) -> None:
    major, minor = OLDEST[package]
    found_major, found_minor = map(int, re.findall(r"\d+", version)[:2])
    if found_major != major or found_minor < minor:
        raise ImportError(
            f"attnc.{package} needs {package} {major}.{minor} or a later {major}.x, and this is "
            f"{version}; run pip install '{package}>={major}.{minor},<{major + 1}'"
        )
