import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def run():
    """Runs a command that must succeed in `folder`, and gives its standard output."""

    def run(folder, *command, input=None, **variables):
        result = subprocess.run(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            input=input,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="session")
def emit(run, build_dir):
    def emit(folder, *flags, **options):
        return run(folder, build_dir / "bin/attnc", "emit", *flags, **options)

    return emit
