import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

H100 = ("--gpu", "h100")


def explained(cli, *flags):
    (graph,) = json.loads(cli("explain", "--json", *flags).stdout)["graphs"]
    return graph


def fields(schedule):
    return set(schedule.split(","))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_traffic_and_work_follow_from_the_sizes(cli, no_nvrtc):
    graph = explained(cli, *H100, "--heads", 8, "--kv-heads", 2, "--seq", 1024, "--head-dim", 64)
    head, scores = 1024 * 64 * 2, 8 * 1024 * 1024 * 4
    assert graph["fused"]["bytes"] == (8 + 2 + 2 + 8) * head
    # Three matrices of scores, and the output in f32, are each written and read.
    assert graph["unfused"]["bytes"] == graph["fused"]["bytes"] + 6 * scores + 2 * 16 * head
    (attention,) = graph["attentions"]
    assert attention["flops"] == 4 * 8 * 1024 * 1024 * 64
    assert attention["predicted_seconds"] > attention["arithmetic_seconds"] > 0


def test_a_paged_cache_counts_its_codes(cli, no_nvrtc):
    flags = "--decode --batch 4 --heads 2 --kv-seq 512 --page-size 16 --kv-dtype fp8"
    graph = explained(cli, *H100, *flags.split())
    assert graph["fused"]["bytes"] == pytest.approx(2 * 4 * 2 * 512 * 128, rel=0.01)
    tiles = graph["attentions"][0]["tiles"]
    assert tiles["depends_on"] == ["key_lengths"]
    assert set("".join(tiles["picture"])) == {"?"}
    assert "depend on key_lengths" in cli("explain", *H100, *flags.split()).stdout


def test_tiles_under_a_finite_mask_are_not_called_visible(cli, no_nvrtc):
    graph = explained(cli, *H100, "--seq", 1024, "--score", "where(j <= i, s, -1e9)")
    tiles = graph["attentions"][0]["tiles"]
    assert tiles["depends_on"] == ["the scores beside a finite mask"]
    assert tiles["visible"] == 0


def predicted(cli, flags):
    return explained(cli, *H100, *flags.split())["predicted_seconds"]


def test_one_item_too_many_takes_another_wave(cli, no_nvrtc):
    flags = "--seq 128 --kv-seq 8k --kv-heads 1 --block-m 128 --block-n 128 --heads"
    nearly_full, full, over = (predicted(cli, f"{flags} {heads}") for heads in (131, 132, 133))
    assert full == pytest.approx(nearly_full, rel=0.01)
    assert 1.5 < over / full < 2


def test_the_longest_item_bounds_the_time(cli, no_nvrtc):
    flags = "--heads 1 --seq 16k --block-m 128 --block-n 128"
    assert predicted(cli, flags + " --causal") > 0.8 * predicted(cli, flags)
    assert predicted(cli, flags + " --causal --batch 8") < 0.6 * predicted(
        cli, flags + " --batch 8"
    )


def test_decoding_follows_the_cards_bandwidth(cli, no_nvrtc):
    flags = ["--decode", "--batch", 64, "--heads", 32, "--kv-heads", 8, "--page-size", 16]
    for gpu in "h100", "h200":
        (attention,) = explained(cli, "--gpu", gpu, *flags)["attentions"]
        assert 1 < attention["predicted_seconds"] / attention["memory_seconds"] < 1.2


def test_a_mask_hides_tiles_of_the_longest_requests(cli, no_nvrtc):
    flags = "--decode --batch 64 --page-size 16 --kv-seq"
    windowed = predicted(cli, f"{flags} 32k --window 1023,0")
    assert windowed == pytest.approx(predicted(cli, f"{flags} 1k"), rel=0.05)
    prefill = "--batch 4 --seq 4k --causal"
    for layout in "--page-size 16", "--varlen":
        assert 1 < predicted(cli, f"{prefill} {layout}") / predicted(cli, prefill) < 1.4
    assert "as long as it can be" in cli("explain", *H100, *flags.split(), "1k").stdout


@pytest.mark.parametrize("flags", ["--rope", "--backward"])
def test_row_kernels_add_to_the_time(cli, no_nvrtc, flags):
    graph = explained(cli, *H100, flags)
    rows = sum(op["bytes"] for op in graph["fused"]["ops"] if op["op"] == "attn.rows")
    attentions = sum(each["predicted_seconds"] for each in graph["attentions"])
    assert graph["predicted_seconds"] - attentions > rows / 3350e9 > 0


@pytest.mark.parametrize(
    "flags", ["--gpu h100 --causal", "--gpu l4 --block-n 32", "--gpu h100 --causal --backward"]
)
def test_the_chosen_schedules_are_the_compilers(cli, no_nvrtc, flags):
    graph = explained(cli, *flags.split(), "--dump-dir", "dump")
    dump = next(Path("dump").glob("*choose-schedule.mlir")).read_text()
    dumped = re.findall(r'#tile.schedule<"\w+", "(.*?)"', dump)
    assert len(dumped) == len(graph["attentions"]) > 0
    for attention in graph["attentions"]:
        assert any(fields(each) <= fields(attention["schedule"]) for each in dumped)
        first, *others = groups = attention["groups"]
        assert first["chosen"]
        assert first["best"] == attention["schedule"]
        assert all(each["misfit"] or each["cycles"] >= first["cycles"] for each in others)
        assert sum(sum(each["lost"].values()) for each in groups) == attention["candidates"] - 1
        assert attention["tile_registers"] <= attention["tile_register_budget"]


@pytest.mark.parametrize(
    "mask", ["j <= i", "(j <= i) & (i - j < 300)", "(j < 70) | (i // 256 == j // 256)"]
)
def test_tiles_match_the_mask(cli, no_nvrtc, mask):
    flags = ["--seq", 1024, "--block-m", 128, "--block-n", 64, "--mask", mask]
    tiles = explained(cli, *H100, *flags)["attentions"][0]["tiles"]
    i, j = np.ogrid[:1024, :1024]
    visible = eval(mask, {"i": i, "j": j}).reshape(8, 128, 16, 64)
    expected = np.where(visible.all((1, 3)), "#", np.where(visible.any((1, 3)), "+", "."))
    assert tiles["picture"] == ["".join(row) for row in expected]
    assert tiles["hidden"] == (expected == ".").sum()


def test_a_huge_mask_is_sampled(cli, no_nvrtc):
    tiles = explained(cli, *H100, "--seq", 2**24, "--causal")["attentions"][0]["tiles"]
    assert tiles["step"] > 1
    assert len(tiles["picture"]) <= 64
    assert tiles["hidden"] == pytest.approx(tiles["visible"], rel=0.02)


def test_marked_lines_give_each_dump(cli, no_nvrtc):
    passes = explained(cli, *H100, "--causal", "--dump-dir", "dump")["passes"]
    before = [line[1:].strip() for line in passes[0]["lines"]]
    for number, each in enumerate(passes[1:], 1):
        after = [line[1:] for line in each["lines"] if line[0] != "-"]
        assert after == Path(f"dump/{number:02}-{each['name']}.mlir").read_text().splitlines()
        assert [line[1:].strip() for line in each["lines"] if line[0] != "+"] == before
        before = [line.strip() for line in after]
    text = cli("explain", *H100, "dump/02-fuse-attention.mlir", "--ir").stdout
    assert re.search(r"^\+ +schedule #tile.schedule", text, re.MULTILINE)
    assert "already tiled" in cli("explain", *H100, "dump/04-tile-attention.mlir").stdout


def test_registers_come_from_nvrtc(cli, monkeypatch):
    flags = ["--gpu", "a100", "--head-dim", 16, "--block-m", 16, "--block-n", 16]
    (kernel,) = explained(cli, *flags)["kernels"]
    assert 16 < kernel["registers"] <= 255
    assert kernel["spill_store_bytes"] == 0
    assert explained(cli, *flags)["kernels"] == [kernel]  # from the cache


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_choice_in_the_epilogue_costs_no_spill(cli, size):
    flags = ["--gpu", "h100", "--head-dim", size, "--causal", "--sinks"]
    assert [kernel["spill_store_bytes"] for kernel in explained(cli, *flags)["kernels"]] == [0]


def test_missing_nvrtc_is_named(cli, no_nvrtc):
    assert explained(cli, *H100)["kernels"][0]["registers"] is None
    assert re.search(r"spills are unknown.*NVRTC", cli("explain", *H100).stdout)


def test_the_users_text_stays_text(cli, no_nvrtc):
    name = "<img src=x onerror=\"alert('1')\">&amp;\x1b.mlir"
    title = "</h1><script>alert(2)</script>"
    graph = cli("graph", "--causal").stdout
    note = f'%masked = attn.mask %scores {{note = "{title}"}}'
    Path(name).write_text(graph.replace("%masked = attn.mask %scores", note))
    cli("explain", *H100, name, "--html", "file.html")
    assert name.replace("\x1b", "?") in Page("file.html").text
    assert title in Page("file.html").text
    assert "\x1b" not in cli("explain", *H100, name).stdout
    assert explained(cli, *H100, name)["source"] == name

    cli("explain", *H100, "--mask", "j <i or h <b and b> 0", "--html", "formula.html")
    assert "j <i or h <b and b> 0" in Page("formula.html").text

    Path("named.mlir").write_text(graph.replace("@attention", f'@"{title}"'))
    cli("explain", *H100, "named.mlir", "--html", "named.html")
    assert f"{title} on the h100" in Page("named.html").text
    for page in map(Page, ["file.html", "formula.html", "named.html"]):
        assert {"svg", "ins", "del"} <= page.tags
        assert not page.tags & {"script", "img", "link", "i"}
        assert not page.attributes & {"src", "href", "onerror"}


@pytest.mark.parametrize(
    "flags", ["--gpu h900", "--gpu l4 --block-n 256 --stages 8", "--gpu h100 --mask j<", "no.mlir"]
)
def test_bad_input_fails_as_in_emit(cli, flags):
    Path("page.html").write_text("old")
    result = cli.refuses("explain", *flags.split(), "--html", "page.html", says="error")
    assert result.stderr == cli.start("emit", *flags.split()).stderr
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_outputs_that_cant_work_are_refused(cli):
    cli.refuses("explain", *H100, "--html", "no/page.html", says="folder doesn't exist")
    cli.refuses("explain", *H100, "--html", "-", "--json", says="standard output")
    cli.refuses("explain", *H100, "--ir", "--json", says="--ir")


def test_every_flag_is_documented(cli):
    docs = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    flags = set(re.findall(r"--[a-z][a-z-]+", cli("explain", "--help").stdout))
    assert {"--json", "--html"} <= flags <= set(re.findall(r"--[a-z][a-z-]+", docs))
