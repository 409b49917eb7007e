"""The suites that time kernels. A suite has cases, and a case builds a problem on a device."""

from benchmarks.suites import (
    decode,
    drawn,
    floats,
    forward,
    fp8,
    graphs,
    indexer,
    masks,
    prefill,
    sparse,
    training,
    variants,
)

SUITES = {
    "forward": forward.suite([]),
    "fp8": fp8.SUITE,
    "variants": variants.SUITE,
    "masks": masks.SUITE,
    "graphs": graphs.SUITE,
    "training": training.SUITE,
    "variants-training": training.VARIANTS_SUITE,
    "greatest-score": training.WATCHED_SUITE,
    "float32": floats.SUITE,
    "sparse": sparse.SUITE,
    "indexer": indexer.SUITE,
    "drawn-forward": drawn.suite(trains=False),
    "drawn-training": drawn.suite(trains=True),
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "formats": decode.FORMATS_SUITE,
}
