"""Writes and checks docs/reference/: the dialects from their ODS, the passes from attnc-opt."""

import argparse
import difflib
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "docs" / "reference"
DIALECTS = {"attn": "dialect/attn/AttnOps.td", "tile": "dialect/tile/TileOps.td"}
NOTICE = "<!-- Generated from {} by `tools/dev docs`. -->\n\n"

# What mlir-tblgen writes for C++ programmers, and what a reader of the IR gets in its place.
TIDYING = [
    (r"\A<!--.*\n+", ""),
    (r"^# '(\w+)' Dialect$", r"# The `\1` dialect"),
    (r"^(### `[\w.]+`) \(.*\)$", r"\1"),
    (r"^(Traits|Interfaces|Effects): .*\n", ""),
    (r"^#### (Parameters|Cases):\n\n(\|.*\n?)+", ""),
    (r"^## Enums\n(.*\n?)*", ""),
    (r"^_(.*)_$", r"\1."),
    (r"^Syntax:\n\n", ""),
    (r"<\n.*# rows\n.*# columns\n.*# elementType\n>", "<{rows}x{columns}x{element type}>"),
    (r"<\n.*# gpu\n.*# fields\n>", "<{gpu}, {fields}>"),
    (r"^operation ::= ", ""),
    (r"^ {14}(?=\S)", "    "),
    (r"(\d+)-bit signless integer", r"`i\1`"),
    (r"32-bit float", "`f32`"),
    (r"`i64` attribute whose minimum value is (\d+) whose maximum value is (\d+)", r"\1 to \2"),
    (r"unit attribute", "flag"),
]

PASSES_INTRODUCTION = """# Passes

`attnc emit` runs these passes in order, and `--dump-dir` writes the IR after each. `attnc-opt` has
a flag for each. A pass leaves alone a graph that isn't at its stage.

```sh
attnc-opt graph.mlir --fuse-attention --choose-schedule='gpu=h100 schedule=blockN=64'
```
"""


@dataclass(frozen=True)
class Tools:
    tablegen: str
    includes: list[str]
    opt: str


def output_of(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT).stdout


def table_as_list(table: re.Match[str]) -> str:
    """One item for an op's table of attributes, operands or results."""
    rows = re.findall(r"<code>(\w+)</code></td><td>.*?</td><td>(.*?)</td>", table[2])
    rows += re.findall(r"^\| `(\w+)` \| (.*) \|$", table[2], flags=re.M)
    item = f"- {table[1]}: " + ", ".join(f"`{name}` ({kind})" for name, kind in rows)
    return textwrap.fill(item, 100, subsequent_indent="  ", break_on_hyphens=False) + "\n"


def dialect_page(tools: Tools, name: str) -> str:
    includes = [f"-I{folder}" for folder in [".", *tools.includes]]
    flags = ["-gen-dialect-doc", f"-dialect={name}", *includes]
    page = output_of(tools.tablegen, *flags, DIALECTS[name])
    page = re.sub(r"^ (?=\S)| +$", "", page, flags=re.M)
    for pattern, replacement in TIDYING:
        page = re.sub(pattern, replacement, page, flags=re.M)
    page = re.sub(r"^#### (\w+):\n\n((?:[<|].*\n)+)\n?", table_as_list, page, flags=re.M)
    page = re.sub(r"\n+(?=##)|\n{3,}", "\n\n", page)
    index = [
        f"| [`{op}`](#{op.replace('.', '')}) | {summary} |"
        for op, summary in re.findall(r"^### `([\w.]+)`\n\n(.*)\.$", page, flags=re.M)
    ]
    page = page.replace("[TOC]", "\n".join(["| op | summary |", "| --- | --- |", *index]))
    return NOTICE.format(f"dialect/{name}/*.td") + page.rstrip() + "\n"


def passes_page(tools: Tools) -> str:
    listing = output_of(tools.opt, "--list-passes")
    summaries = dict(re.findall(r"^  --([\w-]+) +- +(.*)$", listing, flags=re.M))
    options = dict(re.findall(r"^    --(\w+)=\S+ +- (.*)$", listing, flags=re.M))
    # The listing is alphabetical; the table in the source has the order.
    table = (ROOT / "compiler/passes/Pipeline.cpp").read_text()
    sections = [
        f"## `--{name}`\n\n{textwrap.fill(summaries[name], 100, break_on_hyphens=False)}\n"
        for name in sorted(summaries, key=lambda name: table.index(f'"{name}"'))
    ]
    rows = "".join(f"| `{name}` | {meaning} |\n" for name, meaning in options.items())
    parts = [PASSES_INTRODUCTION, f"| option | meaning |\n| --- | --- |\n{rows}", *sections]
    return NOTICE.format("compiler/passes/Pipeline.cpp") + "\n".join(parts)


def pages(tools: Tools) -> dict[Path, str]:
    dialects = {PAGES / f"{name}.md": dialect_page(tools, name) for name in DIALECTS}
    return {**dialects, PAGES / "passes.md": passes_page(tools)}


def write(tools: Tools) -> list[str]:
    PAGES.mkdir(exist_ok=True)
    for path, text in pages(tools).items():
        path.write_text(text)
    return []


def check_pages(tools: Tools) -> list[str]:
    faults = []
    for path, text in pages(tools).items():
        found = path.read_text() if path.exists() else ""
        if found != text:
            lines = difflib.unified_diff(found.splitlines(True), text.splitlines(True))
            faults.append(f"{path} is stale; run `tools/dev docs`\n{''.join(lines)}")
    return faults


def example_fault(tools: Tools, example: str) -> str | None:
    """A whole graph must verify. A fragment must parse, up to the values that it doesn't define."""
    if not example.startswith("attn.graph"):
        example += "%unused = arith.negf %undefined : f32\n"  # stops the run before the verifier
    result = subprocess.run([tools.opt], input=example, capture_output=True, text=True)
    errors = set(re.findall(r"error: (.*)", result.stderr))
    if example.startswith("attn.graph"):
        return None if result.returncode == 0 else result.stderr
    return None if errors == {"use of undeclared SSA value name"} else example + result.stderr


def check_examples(tools: Tools) -> list[str]:
    ops = dialect_page(tools, "attn").partition("\n## Types")[0]
    examples = re.findall(r"^```mlir\n(.*?)^```", ops, flags=re.M | re.S)
    faults = [fault for example in examples if (fault := example_fault(tools, example))]
    return faults if examples else ["the ops have no examples"]


def main() -> None:
    actions = {"write": write, "check-pages": check_pages, "check-examples": check_examples}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("--tablegen", required=True, help="the path of mlir-tblgen")
    parser.add_argument("--include", action="append", default=[], help="a folder of MLIR's headers")
    parser.add_argument("--opt", required=True, help="the path of attnc-opt")
    arguments = parser.parse_args()
    tools = Tools(arguments.tablegen, arguments.include, arguments.opt)
    if faults := actions[arguments.action](tools):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
