"""The graphs that `--model` gives, in the terms in which model_probe sees a layer."""

import json
import re
import subprocess
from dataclasses import replace

from model_configs import count_of, filled, nest_of
from model_probe import TOKENS, Layer, rounded

# Heads have their own keys in Transformers, and some lists grow with the tokens.
AS_PROBED = ("--no-latent", "--seq", TOKENS)


def run(program, fields, *flags):
    command = [program, "graph", "--model", "-", *map(str, flags)]
    result = subprocess.run(command, input=json.dumps(fields), capture_output=True, text=True)
    assert result.returncode == 0 or "attnc: error" in result.stderr, result.stderr
    return result


def graphs_of(program, fields, *flags):
    """Empty for a refusal."""
    text = run(program, fields, *flags).stdout
    return text.split("// -----") if text else []


def layer_in(graph, tokens):
    def number(pattern, otherwise):
        found = re.search(pattern, graph)
        return float(found[1]) if found else otherwise

    left = number(r"%window_left: i32 {default = (\d+)", tokens)
    right = (
        0
        if "cmpi sle, %j, %i " in graph
        else number(r"%window_right: i32 {default = (\d+)", tokens)
    )
    chunk = number(r"%size = arith.constant (\d+)", tokens)
    kv_heads = int(number(r"hints {B = \d+, H = (\d+)", 0))
    return Layer(
        heads=kv_heads * int(number(r"%q: \[B, (\d+)\*H", 1)),
        kv_heads=kv_heads,
        head_dim=int(number(r"%q: \[.*, (\d+)\]", 0)),
        v_dim=int(number(r"%v: \[.*, (\d+)\]", 0)),
        scale=rounded(number(r"%scale: f32 {default = ([\d.e+-]+)", 0)),
        softcap=rounded(number(r"%softcap: f32 {default = ([\d.e+-]+)", 0)),
        sinks="%sinks:" in graph,
        bias="alibi" if "%slopes:" in graph else "",
        most=int(number(r"hints {.*W = (\d+)", 0)),
        seen=tuple(
            (max(i - left, i - i % chunk), min(i + right, i - i % chunk + chunk - 1, tokens - 1))
            for i in range(tokens)
        ),
    )


def layer_count(fields):
    if nest := nest_of(fields):
        return layer_count(fields[nest])
    return count_of(fields)


def is_same(ours, theirs):
    if ours.most:  # lists can name any keys, and must be as long as the longest that's needed
        if theirs.most != ours.most < theirs.keys:
            return False
        ours = replace(ours, seen=theirs.seen)
    return replace(ours, scale=theirs.scale) == theirs and abs(ours.scale / theirs.scale - 1) < 2e-3


def verdict(program, fields, observed, *flags):
    """ "right", "refused", or what is wrong."""
    flags = (*flags, *AS_PROBED)
    result = run(program, fields, *flags)
    if not result.stdout:
        return "refused"
    graphs = result.stdout.split("// -----")
    if not observed:
        return "a graph for a model with no attention"
    tokens = max(len(layer.seen or [0]) for layer in observed)
    count = layer_count(fields) or layer_count(filled(fields))
    if len(graphs) == 1 and len(observed) >= count and "leaves out" not in result.stderr:
        graphs *= len(observed)
    else:  # those that are refused have no attention, or aren't listed
        by_layer = [graphs_of(program, fields, *flags, "--layer", layer) for layer in range(count)]
        numbers = [layer for layer, found in enumerate(by_layer) if found]
        if 0 < len(numbers) < count and numbers != [layer.number for layer in observed]:
            return f"other layers than {numbers} have attention"
        graphs = [graph for found in by_layer for graph in found] or graphs * len(observed)
    if len(graphs) != len(observed):
        return f"{len(graphs)} layers have attention, and should be {len(observed)}"
    for number, (graph, layer) in enumerate(zip(graphs, observed, strict=True)):
        if not is_same(layer_in(graph, tokens), layer):
            return f"attention {number} is {layer_in(graph, tokens)}, and should be {layer}"
    return "right"


def shortened(graphs):
    """Without the last digits of a scale, which depend on how it was worked out."""
    return re.sub(r"\d\.\d{7,}", lambda number: f"{float(number[0]):.6g}", graphs)


def verdict_on_omission(program, fields):
    """As `verdict`, for a config that leaves fields to the defaults that Transformers fills in."""
    if (whole := filled(fields)) is None:
        return "refused"
    result = run(program, fields)
    if not result.stdout and "can't use the config" not in result.stderr:
        return "refused"
    wanted = run(program, whole)
    if shortened(result.stdout) != shortened(wanted.stdout):
        return f"other graphs than with the defaults filled in: {result.stderr}{wanted.stderr}"
    varies = "// -----" in wanted.stdout or "leaves out" in wanted.stderr
    if varies and "list which layers" in run(program, fields, "--layer", 0).stderr:
        return "right"
    for layer in range(min(layer_count(whole), 8) if varies else 0):
        if graphs_of(program, fields, "--layer", layer) != graphs_of(
            program, whole, "--layer", layer
        ):
            return f"another layer {layer} than with the defaults filled in"
    return "right"
