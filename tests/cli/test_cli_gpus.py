"""Architectures with no listed card, and cards that get their own limits from the driver."""

import json
import re
from pathlib import Path

import pytest

SMALL = ("--head-dim", 16, "--heads", 2, "--seq", 64)
TUNE = ("tune", *SMALL, "--candidates", 2, "--seconds", 0.01)


def limits(cli, *flags):
    (graph,) = json.loads(cli("explain", "--json", *SMALL, *flags).stdout)["graphs"]
    return graph["gpu"]


@pytest.mark.parametrize(
    ("given", "name", "architecture", "shared"),
    [
        ("GH200", "gh200", "sm_90a", 227),
        ("h20", "h20", "sm_90a", 227),
        ("NVIDIA H800", "h800", "sm_90a", 227),
        ("a40", "a40", "sm_86", 99),
        ("b300", "b300", "sm_103", 227),
        ("sm_103a", "b300", "sm_103", 227),
        ("sm_100f", "b200", "sm_100", 227),
        ("8.7", "sm_87", "sm_87", 163),
        ("compute_110", "sm_110", "sm_110", 227),
        ("sm121f", "sm_121", "sm_121", 99),
        ("sm_95", "sm_95", "sm_95", 99),
        ("sm_200", "sm_200", "sm_200", 99),
        ("L4:SMs=76:smem=80", "sm_89:sms=76:smem=80", "sm_89", 80),
        ("h200:sms=132", "h200", "sm_90a", 227),
    ],
)
def test_names(cli, no_nvrtc, given, name, architecture, shared):
    gpu = limits(cli, "--gpu", given)
    assert (gpu["name"], gpu["shared_bytes_per_block"]) == (name, shared * 1024)
    cuda = cli("emit", "--gpu", given).stdout
    assert f"-arch={architecture} " in cuda.replace("\n//", "")
    assert ("wgmma.mma_async" in cuda) == (architecture == "sm_90a")


@pytest.mark.parametrize("architecture", ["sm_87", "sm_103", "sm_121"])
def test_an_architecture_compiles_and_its_dump_goes_on(cli, architecture):
    flags = ("--gpu", architecture + ":sms=20", "--format", "ptx")
    ptx = cli("emit", *SMALL, *flags, "--dump-dir", "dump").stdout
    assert f".target {architecture}\n" in ptx
    assert cli("emit", *Path("dump").glob("*choose-schedule.mlir"), *flags).stdout == ptx


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("4090", "unknown GPU"),
        ("sm_9000", "unknown GPU"),
        ("sm_79", "too old"),
        ("h100:cores=3", "no limit 'cores=3'"),
        ("h100:", "no limit"),
        ("h100:sms=0", "sms must be a whole number from 1"),
        ("h100:smem=99999999999", "smem must be"),
        ("sm_95", "can't compile for sm_95"),
    ],
)
def test_bad_names(cli, name, says):
    cli.refuses("emit", *SMALL, "--gpu", name, "--format", "ptx", says=says)


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("NVIDIA B300 SXM6 AC,103,148,227,126,6250", "b300"),
        ("NVIDIA GB300,103,152,227,129,6250", "sm_103:sms=152:l2=129"),
        ("NVIDIA GH200 480GB,90,132,227,60,3125", "gh200"),
        ("NVIDIA H200 NVL,90,132,227,60,3750", "h200"),
        ("NVIDIA H20-3e,90,78,227,60,3750", "h20"),
        ("NVIDIA H100 PCIe,90,114,227,50,1593", "sm_90:sms=114:gbs=2039"),
        ("NVIDIA H200 MIG 1g.18gb,90,16,227,7,470", "h200:sms=16:l2=7:gbs=602"),
        ("NVIDIA GeForce RTX 4090,89,128,99,72,788", "rtx4090"),
        ("NVIDIA L40,89,142,99,96,675", "sm_89:sms=142:l2=96:gbs=864"),
        ("NVIDIA RTX A4000,86,48,99,4,350", "sm_86:sms=48:l2=4:gbs=448"),
        ("A card to come,130,200,300,256,0", "sm_130:sms=200:l2=256:smem=300"),
    ],
)
def test_a_card_gets_its_own_limits(cli, mock_driver, no_nvrtc, monkeypatch, card, name):
    monkeypatch.setenv("MOCK_CARD", card)
    gpu = limits(cli)
    assert (gpu["name"], gpu["shared_bytes_per_block"]) == (name, int(card.split(",")[3]) * 1024)
    assert gpu == limits(cli, "--gpu", name)


def test_the_cache_tells_cards_apart(cli, mock_driver, monkeypatch):
    """Decoding splits its keys to fill the SMs, and takes the stages that fit."""
    kernels = []
    for card in ("A,89,76,99,64,560", "A,89,20,99,64,560", "A,89,76,48,64,560"):
        monkeypatch.setenv("MOCK_CARD", card)
        cuda = cli("emit", "--decode", "--head-dim", 256).stdout
        kernels.append(cuda.partition("This file")[2])
    assert kernels[0] != kernels[1]
    assert max(map(int, re.findall(r"shared memory: (\d+)", kernels[2]))) <= 48 * 1024
    assert cli("cache", "list").stdout.count("CUDA for sm_89:") == 3


def test_an_unlisted_card_is_tuned_and_bundled_under_its_name(cli, mock_driver, monkeypatch):
    name = "sm_89:sms=76:l2=64:gbs=717"
    monkeypatch.setenv("MOCK_CARD", "NVIDIA GeForce RTX 4080,89,76,99,64,560")
    monkeypatch.setenv("ATTNC_TUNING", "tuning.json")
    cli(*TUNE)
    assert [w["gpu"] for w in json.loads(Path("tuning.json").read_text())["winners"]] == [name]
    assert "tuned schedules" in cli("bundle", *SMALL, "--gpu", name, "-o", "b").stderr
    assert f"{name} sm_89 " in cli("bundle", "--list", "b").stdout
    monkeypatch.setenv("MOCK_CARD", "NVIDIA GeForce RTX 4060,89,24,99,24,212")
    assert "tuned" not in cli("bench", *SMALL, "--samples", 1).stderr


@pytest.mark.parametrize(
    ("card", "former", "other"),
    [
        ("NVIDIA B300 SXM6 AC,103,148,227,126,6250", "a10", "a100"),
        ("NVIDIA GH200 480GB,90,132,227,60,3125", "h200", "h100"),
        ("NVIDIA H100 PCIe,90,114,227,50,1593", "h100", "a100"),
    ],
)
def test_a_winner_under_a_cards_former_name(cli, mock_driver, monkeypatch, card, former, other):
    monkeypatch.setenv("MOCK_CARD", card)
    monkeypatch.setenv("ATTNC_TUNING", "tuning.json")
    cli(*TUNE)
    stored = json.loads(Path("tuning.json").read_text())
    for name in (former, other):
        stored["winners"][0]["gpu"] = name
        Path("tuning.json").write_text(json.dumps(stored))
        assert ("tuned" in cli("bench", *SMALL, "--samples", 1).stderr) == (name == former)


@pytest.mark.gpu
def test_the_card_of_this_machine(cli):
    name = re.search(r"scheduled as ([^\s;]+)", cli("doctor").stdout)[1]
    assert limits(cli) == limits(cli, "--gpu", name)
    cli("run", *SMALL, "--device", "cuda", "--gpu", name + ":sms=7", "--check")
