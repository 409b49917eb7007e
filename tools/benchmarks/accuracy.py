"""Measures attnc's error on Q, K and V from a layer of a pretrained model, beside cuDNN's."""

import argparse
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks import BUILD_DIR, ROOT
from benchmarks.checks import errors, reference
from benchmarks.peers.dense import sdpa

TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
WORST_RATIO = 1.5  # of attnc's error to cuDNN's


def capture(args: argparse.Namespace) -> None:
    import transformers
    from safetensors.torch import save_file

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModel.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="sdpa"
    )
    ids = tokenizer(
        args.text.read_text(), truncation=True, max_length=args.tokens, return_tensors="pt"
    ).input_ids

    attend = torch.nn.functional.scaled_dot_product_attention
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=attend) as spy,
        torch.no_grad(),
    ):
        model(ids)
    if not 0 <= args.layer < spy.call_count:
        sys.exit(f"--layer is {args.layer}; {args.model} has layers 0 to {spy.call_count - 1}")
    call = spy.call_args_list[args.layer]
    q, k, v = call.args[:3]
    # `compare` applies a causal mask and the usual scale, so any other scale goes into Q.
    if not call.kwargs.get("is_causal"):
        sys.exit(f"{args.model} doesn't use a plain causal mask; choose a decoder such as GPT-2")
    q = q * math.sqrt(q.shape[-1]) * (call.kwargs.get("scale") or 1 / math.sqrt(q.shape[-1]))
    tensors = {
        name: t.to(TYPES[args.dtype]).contiguous() for name, t in {"q": q, "k": k, "v": v}.items()
    }
    save_file(tensors, args.output, metadata={"model": args.model, "layer": str(args.layer)})
    print(f"{args.output}: q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}, {args.dtype}")


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1).flatten(0, 1) for t in (k, v))
    heads = [reference(*head, causal=True) for head in zip(q.flatten(0, 1), k, v, strict=True)]
    return torch.stack(heads).view(*q.shape[:3], -1)


def compare(args: argparse.Namespace) -> None:
    from safetensors.torch import load_file

    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU: attnc's interpreter, and no cuDNN")
    worst = 0.0
    for path in args.files:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "out.safetensors")
            command: list[str | Path]
            command = [BUILD_DIR / "bin/attnc", "run", "--inputs", path, "--causal", "-o", result]
            command += ["--device", "cuda" if on_gpu else "cpu"]
            if subprocess.run(command, stdout=subprocess.DEVNULL).returncode != 0:
                sys.exit(1)
            results = {"attnc": load_file(result)["out"].clone()}
        q, k, v = (load_file(path)[name] for name in "qkv")
        if on_gpu:
            results["cudnn"] = sdpa("cudnn", q.cuda(), k.cuda(), v.cuda(), causal=True)().cpu()
        wanted = exact(q, k, v)
        results["rounding alone"] = wanted.to(q.dtype)

        print(f"{path.name}: relative error against float64")
        found = {name: errors(out, wanted) for name, out in results.items()}
        for name, (whole, row) in found.items():
            print(f"  {name:15} whole {whole:.3e}  worst row {row:.3e}")
        if on_gpu:
            ratio = found["attnc"][0] / found["cudnn"][0]
            worst = max(worst, ratio)
            print(f"  attnc / cudnn   whole {ratio:.3f}x")
    if worst > WORST_RATIO:
        sys.exit(f"attnc's error is over {WORST_RATIO} times cuDNN's")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    modes = parser.add_subparsers(required=True, metavar="{capture,compare}")
    mode = modes.add_parser("capture", help="save one layer's Q, K and V as safetensors")
    mode.add_argument("output", type=Path)
    mode.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    mode.add_argument("--layer", type=int, default=4)
    mode.add_argument("--dtype", choices=TYPES, default="bf16")
    mode.add_argument("--text", type=Path, default=ROOT / "docs/cli.md")
    mode.add_argument("--tokens", type=int, default=1000)
    mode.set_defaults(action=capture)
    mode = modes.add_parser("compare", help="print the errors on captured tensors")
    mode.add_argument("files", type=Path, nargs="+")
    mode.set_defaults(action=compare)


def run(args: argparse.Namespace) -> None:
    args.action(args)
