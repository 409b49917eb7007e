"""The suites that time kernels. A suite has cases, and a case builds a problem on a device."""

from benchmarks.suites import decode, forward, fp8, graphs, prefill, training, variants

SUITES = {
    "forward": forward.suite([]),
    "fp8": fp8.SUITE,
    "variants": variants.SUITE,
    "graphs": graphs.SUITE,
    "training": training.SUITE,
    "variants-training": training.VARIANTS_SUITE,
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "formats": decode.FORMATS_SUITE,
}
