import os
import subprocess

import pytest
from switch import environment


@pytest.fixture
def attnc(build_dir, tmp_path):
    """Runs the CLI in the test's own folder, with the simulator as its GPU."""

    def start(*args, fails=False, **variables):
        result = subprocess.run(
            [build_dir / "bin/attnc", *map(str, args)],
            env=os.environ | environment(build_dir) | {"ATTNC_CACHE_SIZE": "0"} | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (result.returncode > 0) == fails and result.returncode >= 0, (
            result.stdout + result.stderr
        )
        return result.stdout + result.stderr

    return start
