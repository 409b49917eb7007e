"""The tests of the dialects and the passes. To run some of them, with LLVM's tools on the PATH:

lit -v tests/lit/fuse-attention [--param build=FOLDER]
"""

import os
from pathlib import Path

import lit.formats

here = Path(__file__).resolve().parent
build = Path(lit_config.params.get("build", here.parents[1] / "build")).resolve()

config.name = "attnc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(build / "tests" / "lit")
config.environment["PATH"] = os.pathsep.join([str(build / "bin"), config.environment["PATH"]])
config.substitutions += [
    ("%{inputs}", str(here / "Inputs")),
    ("%{verify}", "--split-input-file --verify-diagnostics"),
    # For FileCheck: the graph has no op on tensors but those that the test names.
    ("%{no-other-passes}", "--implicit-check-not='{{attn.(attention|rows|map|matmul) }}'"),
]
