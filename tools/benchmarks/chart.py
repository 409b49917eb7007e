"""Draws attnc's speed over the best peer's, from the files that the suites write with --json."""

import argparse
import json
import math
import statistics
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from benchmarks.peers import PEERS
from benchmarks.tables import speedups

TITLES = {
    "forward": "Forward",
    "fp8": "Forward in FP8",
    "training": "Training step",
    "decode": "Paged decoding",
    "prefill": "Prefill",
    "variants": "Variants, forward",
    "variants-training": "Variants, training",
}
# Where a peer's work isn't quite attnc's.
REMARKS = {("fp8", "cudnn"): " in bf16"} | {("decode", x): " unpaged" for x in ("cudnn", "flash")}
LEGEND = (
    "A dot is one case, against its fastest peer, and a bar their geometric mean. "
    "Those peers are named on the left."
)
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 760, 250, 684, 64, 44, 26
MOST_NAMES = 3  # that fit beside a bar
# The chart has its own background, since a page's theme need not be the browser's.
PAPER, INK, FAINT, RULE, FILL, DOT = "#fff", "#1f2328", "#59636e", "#d1d9e0", "#9cc7f7", "#0a3069"


@dataclass(frozen=True)
class Suite:
    title: str
    peers: str  # that were the fastest in some case
    card: str
    ratios: list[float]


def read(mode: str, path: Path, peers: list[str]) -> Suite:
    """Takes the cases that attnc and one of `peers` both ran, each against the fastest of those."""
    try:
        report = json.loads(path.read_text())
        card, figures = str(report["card"]), report["figures"]
        wrong = [case for case, row in figures.items() if not 0 < row.get("attnc", 1) < math.inf]
        found = speedups(figures, "attnc", peers).values()
    except OSError as error:
        sys.exit(f"can't read {path}: {error.strerror}")
    except (ValueError, KeyError, TypeError, AttributeError):
        sys.exit(f"{path} isn't what `tools/bench.py {mode} --json` writes")
    if wrong:
        sys.exit(f"{path} has a wrong result for {', '.join(wrong)}; fix that and measure again")
    if not found:
        sys.exit(
            f"{path} has no case with both attnc and {' or '.join(peers)}; "
            f"run `tools/bench.py {mode}`"
        )
    winners = Counter(x.over for x in found).most_common()
    names = [PEERS[name].title + REMARKS.get((mode, name), "") for name, _ in winners]
    if len(names) > MOST_NAMES:
        names[MOST_NAMES - 1 :] = [f"{len(names) - MOST_NAMES + 1} more"]
    return Suite(TITLES[mode], ", ".join(names), card, [x.ratio for x in found])


def add(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> Element:
    element = SubElement(parent, tag)
    element.text = text
    for name, value in attributes.items():
        written = value if isinstance(value, str) else f"{round(value, 1):g}"
        element.set(name.replace("_", "-"), written)
    return element


def draw(suites: list[Suite]) -> Element:
    most = max(1.0, *(max(suite.ratios) for suite in suites))
    step = 0.5 if most <= 4 else math.ceil(most / 8)
    ticks = [step * n for n in range(math.floor(most / step) + 2)]
    scale, bottom = (RIGHT - LEFT) / ticks[-1], TOP + ROW * len(suites)
    height, heading = bottom + 32, f"attnc's speed over the best peer's on one {suites[0].card}"

    size = {"width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", role="img")
    add(svg, "title", heading)
    add(svg, "rect", x=0.5, y=0.5, width=WIDTH - 1, height=height - 1, fill=PAPER, stroke=RULE)
    page = add(svg, "g", font_family="Helvetica,Arial,sans-serif", font_size=12, fill=FAINT)
    add(page, "text", heading, x=20, y=28, font_size=16, font_weight="bold", fill=INK)
    add(page, "text", LEGEND, x=20, y=47)
    for tick in ticks:
        x = LEFT + tick * scale
        add(page, "line", x1=x, x2=x, y1=TOP, y2=bottom, stroke=RULE)
        add(page, "text", f"{tick:g}x", x=x, y=bottom + 17, text_anchor="middle")
    for index, suite in enumerate(suites):
        mean, y = statistics.geometric_mean(suite.ratios), TOP + ROW * (index + 0.5)
        row = add(page, "g")
        add(row, "text", suite.title, x=20, y=y - 2, font_size=14, fill=INK)
        add(row, "text", suite.peers, x=20, y=y + 13)
        add(row, "rect", x=LEFT, y=y - BAR / 2, width=mean * scale, height=BAR, fill=FILL)
        add(row, "text", f"{mean:.2f}x", x=RIGHT + 16, y=y + 5, font_size=16, fill=INK)
        dots = add(row, "g", fill=DOT, fill_opacity=0.8)
        for n, ratio in enumerate(sorted(suite.ratios)):  # in lanes, so that close ones show
            add(dots, "circle", cx=LEFT + ratio * scale, cy=y + 8 * ((n + 1) % 3 - 1), r=2.5)
    add(page, "line", x1=LEFT + scale, x2=LEFT + scale, y1=TOP, y2=bottom, stroke=INK)
    return svg


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="MODE=FILE", help=f"of {', '.join(TITLES)}")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the SVG file to write")
    parser.add_argument(
        "--peers", nargs="+", choices=PEERS, default=list(PEERS), help="count only these"
    )


def run(args: argparse.Namespace) -> None:
    paths: dict[str, Path] = {}
    for given in args.files:
        mode, _, name = given.partition("=")
        if mode not in TITLES or not name or mode in paths:
            args.error(f"can't take '{given}'; write MODE=FILE once for any of {', '.join(TITLES)}")
        paths[mode] = Path(name)
    suites = [read(mode, paths[mode], args.peers) for mode in TITLES if mode in paths]
    if len(cards := sorted({suite.card for suite in suites})) > 1:
        sys.exit(f"the files are from {' and '.join(cards)}; measure them all on one card")
    svg = draw(suites)
    ElementTree.indent(svg, "")
    try:
        args.output.write_text(ElementTree.tostring(svg, "unicode") + "\n", "utf-8")
    except OSError as error:
        sys.exit(f"can't write {args.output}: {error.strerror}")
