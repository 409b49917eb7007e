"""The commands of `tools/bench.py`."""

import argparse
import importlib
import sys

from benchmarks.program import RefusedError

# For each command, its module and its help. A module has `add_arguments(parser)` and `run(args)`.
COMMANDS = {
    "forward": ("timing", "the forward pass"),
    "fp8": ("timing", "e4m3 Q, K and V, and INT8 products"),
    "variants": ("timing", "masks and score functions"),
    "masks": ("timing", "a causal mask, written as a formula or given as a tensor"),
    "graphs": ("timing", "fused layers, against plain attention of the same size"),
    "training": ("timing", "forward and backward"),
    "variants-training": ("timing", "forward and backward, with masks and score functions"),
    "greatest-score": ("timing", "forward and backward, with each head's greatest score"),
    "float32": ("timing", "float32 attention, forward and backward"),
    "sparse": ("timing", "attention to chosen keys"),
    "indexer": ("timing", "choosing each query's best keys"),
    "drawn-forward": ("timing", "the forward pass of open models, on shapes drawn from a seed"),
    "drawn-training": ("timing", "the same, forward and backward"),
    "decode": ("timing", "decoding from pages"),
    "prefill": ("timing", "paged and packed prefill"),
    "formats": ("timing", "one decoding step from each format of the cache"),
    "compile": ("compiling", "compile the kernels of the suites above, in parallel"),
    "chart": ("chart", "draw the speeds that those suites wrote with --json"),
    "training-memory": ("memory", "the memory of a training step at 128k tokens"),
    "startup": ("startup", "first result, new length, host time"),
    "predicted": (
        "predictions",
        "the time that `attnc explain` predicts, against the measured one",
    ),
    "tuned": ("predictions", "the default schedule's time, against that of the tuner's winner"),
    "record": ("recording", "record the timings that the model of time is fitted to"),
    "fit": ("fitting", "fit the model's constants to those timings; needs no GPU"),
    "models": ("models", "whole Transformers models"),
    "compiled": ("compiled", "a training step of GPT-2, with and without the compile back end"),
    "vllm": ("engine.command", "vLLM on attnc, beside its own FlashAttention back end"),
    "accuracy": ("accuracy", "the error on a pretrained model's Q, K and V"),
    "perplexity": ("perplexity", "a pretrained model's perplexity with each format of the cache"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description="Measures attnc's speed and accuracy.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, about) in COMMANDS.items():
        command = commands.add_parser(name, help=about)
        if argv[:1] == [name]:  # the others may need packages that aren't installed
            module = importlib.import_module(f"benchmarks.{module_name}")
            command.description = module.__doc__
            command.set_defaults(command=name, run=module.run, error=command.error)
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except RefusedError as error:
        sys.exit(str(error))
