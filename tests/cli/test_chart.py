"""`tools/bench.py chart`, on invented figures."""

import json
import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

CHART = sys.executable, Path(__file__).resolve().parents[2] / "tools/bench.py", "chart"


@pytest.fixture
def chart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *files: subprocess.run(
        [*CHART, "-o", "speed.svg", *files], capture_output=True, text=True
    )


def write(name, *rows, card="A <card>"):
    figures = {f"case{n}": row for n, row in enumerate(rows)}
    Path(name).write_text(json.dumps({"card": card, "figures": figures}))


def test_bars_and_dots_are_to_scale(chart):
    left_out = {"int8_qk": 9, "cudnn": 1}, {"attnc": 9}, {"attnc": 9, "cudnn": math.nan}
    write("a", {"attnc": 1, "cudnn": 2}, {"attnc": 9, "cudnn": 2}, *left_out)
    write("b", {"attnc": 3, "flex": 1})
    assert chart("variants=b", "fp8=a").returncode == 0
    text = Path("speed.svg").read_text()
    svg = ElementTree.fromstring(text)
    assert {"1.50x", "3.00x"} <= set(svg.itertext())
    assert svg.find("{*}title").text.endswith("A <card>")

    bars = svg.findall(".//{*}g/{*}rect")
    zero, one = float(bars[0].get("x")), float(svg.findall(".//{*}line")[-1].get("x1"))
    widths = [float(bar.get("width")) / (one - zero) for bar in bars]
    dots = [(float(dot.get("cx")) - zero) / (one - zero) for dot in svg.findall(".//{*}circle")]
    assert widths == pytest.approx([1.5, 3], abs=0.01)
    assert dots == pytest.approx([0.5, 4.5, 3], abs=0.01)

    chart("fp8=a", "variants=b")
    assert Path("speed.svg").read_text() == text


def test_each_case_is_against_its_best_peer(chart):
    write("a", {"attnc": 8, "cudnn": 2, "fa3": 4, "copy": 9}, {"attnc": 8, "cudnn": 1, "fa3": 0.5})
    for flags, mean, names in (
        ([], "4.00x", "FA3, cuDNN in bf16"),
        (["--peers", "cudnn"], "5.66x", "cuDNN in bf16"),
    ):
        assert chart("fp8=a", *flags).returncode == 0
        assert {mean, names} <= set(ElementTree.parse("speed.svg").getroot().itertext())


def test_refusals(chart):
    write("good", {"attnc": 1, "cudnn": 1})
    write("other", {"attnc": 1, "cudnn": 1}, card="Another")
    write("wrong", {"attnc": math.nan, "cudnn": 1})
    Path("list").write_text("[]")
    for files, message in (
        (["good"], "write MODE=FILE"),
        (["fp8=good", "fp8=good"], "once"),
        (["fp8=missing"], "can't read missing"),
        (["fp8=list"], "isn't what"),
        (["fp8=wrong"], "wrong result for case0"),
        (["variants=good", "--peers", "flex"], "no case with both attnc and flex"),
        (["fp8=good", "decode=other"], "on one card"),
    ):
        result = chart(*files)
        assert result.returncode and message in result.stderr
    assert not Path("speed.svg").exists()
