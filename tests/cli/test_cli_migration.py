"""Schedules that release 0.1 stored, with fields that are now derived."""

import json
import re
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "runtime/samples"
BACKWARD = {"attention": {"dtype": "bf16", "head_size": 128, "return_lse": True}}
BACKWARD["gradients"] = ["q", "k", "v"]


def listed_schedule(cli, bundle):
    return re.search(r" with (\S+=\S+)", cli("bundle", "--list", bundle).stdout)[1]


@pytest.mark.parametrize(
    ("stored", "upgraded"),
    [
        ("joins=0", "loop=gradient"),
        ("joins=1;blockN=64", "loop=dkdv|dkdv-split;blockN=64"),
        ("joins=2, adder=0", "loop=dkdvdq"),
        ("adder=1,stages=2", "loop=dkdvdq-warpgroup,stages=2"),
        ("relay=1", "loop=dkdv-split"),
        ("relay=0,inOrder=1,joins=1", "loop=dkdv"),
        ("columnSplits=1,blockN=64", "blockN=64"),
        ("blockN=64,bandRows=16", "blockN=64,bandRows=16"),
    ],
)
def test_a_recorded_list(cli, stored, upgraded):
    Path("list.jsonl").write_text(json.dumps(BACKWARD | {"schedule": stored}))
    cli("bundle", "--from", "list.jsonl", "--gpu", "h100", "-o", "new")
    assert listed_schedule(cli, "new") == upgraded


def test_a_bundle(cli):
    """It was made with `--schedule relay=0,columnSplits=1,blockN=32`."""
    old = SAMPLES / "format1-schedule.bundle"
    upgraded = "loop=forward,blockN=32"
    assert listed_schedule(cli, old) == upgraded
    cli("bundle", "--from", old, "--gpu", "a100", "-o", "new")
    assert listed_schedule(cli, "new") == upgraded


def test_every_winner_of_a_tuning_file_still_serves(cli, monkeypatch):
    """attnc 0.1.0 wrote it on the mock driver, and it is never written again."""
    sample = SAMPLES / "format1.tuning.json"
    monkeypatch.setenv("ATTNC_TUNING", str(sample))
    winners = json.loads(sample.read_text())["winners"]
    Path("list").write_text("".join(json.dumps(winner["request"]) + "\n" for winner in winners))
    notes = cli("bundle", "--from", "list", "--gpu", winners[0]["gpu"], "-o", "new").stderr
    assert f"serve {len(winners)} of the kernels" in notes
    assert "default schedule" not in notes
