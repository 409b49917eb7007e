"""A fixed field of a schedule is taken by some kernel, or refused."""

import json
import re
from pathlib import Path

import pytest

BACKWARD = "--backward --lse --head-dim 64"


def emit(flags, schedule):
    return ("emit", "--gpu", "h100", *flags.split(), "--schedule", schedule)


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("", "joins=2"),
        ("", "blockN=64,adder=1"),
        ("", "splitBlocks=7"),
        ("", "splitFill=200"),
        ("--decode", "splits=1,splitFill=200"),
        ("--decode", "packedHeads=1"),
        ("--decode --kv-dtype int4", "stages=3"),
        ("--decode --kv-dtype int4", "spareSlot=1"),
        ("--fp8", "splits=4"),
        (BACKWARD, "splits=4"),
        (BACKWARD, "lazyMaximum=0"),
        (BACKWARD + " --deterministic", "adder=1"),
        ("--backward --lse --head-dim 64 --v-dim 64 --gradients q", "relay=1"),
    ],
)
def test_a_field_that_no_kernel_takes(cli, flags, schedule):
    cli.refuses(*emit(flags, schedule), says=f"no kernel takes {schedule.split(',')[-1]}: .*leave")


@pytest.mark.parametrize(
    ("flags", "schedule"),
    [
        ("", "joins=0,adder=0,splits=1,splitBlocks=1,packedHeads=0"),
        ("--decode --kv-heads 4", "packedHeads=1,splits=4,splitBlocks=7,splitFill=200"),
        ("--backward --head-dim 64", "joins=1,lazyMaximum=0"),  # each by another kernel
    ],
)
def test_fields_that_are_taken(cli, flags, schedule):
    assert "__global__" in cli(*emit(flags, schedule)).stdout


def test_a_part_is_for_its_own_kernel(cli):
    cli(*emit(BACKWARD, "joins=1;blockN=64"))
    cli.refuses(*emit(BACKWARD, "joins=1;joins=1"), says="part 2 .*no kernel takes joins=1")


def test_a_field_in_a_dump(cli):
    cli("emit", "--gpu", "h100", "--dump-dir", "dump")
    (dump,) = Path("dump").glob("*choose-schedule.mlir")
    dump.write_text(dump.read_text().replace('resident=1"', 'resident=1,joins=2"'))
    cli.refuses("emit", dump, "--gpu", "h100", says="no kernel takes joins=2")


def test_a_graph_with_no_attention(cli):
    Path("rows.mlir").write_text("""
        attn.graph @rows(%x: [B, H, M, 64] f16) -> (out) {
          %out = attn.cast %x : [B, H, M, 64] f16 to bf16
          attn.return %out : [B, H, M, 64] bf16
        }""")
    cli("emit", "rows.mlir", "--gpu", "h100")
    cli.refuses(*emit("rows.mlir", "blockM=64"), says="no kernel takes blockM=64.*no attention")
    cli.refuses(*emit("rows.mlir", "blocks=64"), says="no field 'blocks'")


def test_a_whole_schedule_may_name_every_field(cli):
    flags = "--decode --kv-dtype int4"
    cuda = cli("emit", "--gpu", "h100", *flags.split()).stdout
    fields = dict(re.findall(r"(\w+)=(\d+)", re.search(r"// blockM=.*\n(//.*\n)*", cuda)[0]))
    fields |= {"stages": 2, "splits": 1, "splitFill": 200}
    assert (
        "splitFill=200" in cli(*emit(flags, ",".join(f"{k}={v}" for k, v in fields.items()))).stdout
    )


def test_a_stored_request_keeps_such_a_field(cli):
    request = {"attention": {"dtype": "bf16", "head_size": 16}, "schedule": "joins=2"}
    Path("list.jsonl").write_text(json.dumps(request))
    cli("bundle", "--from", "list.jsonl", "--gpu", "h100", "-o", "first")
    cli("bundle", "--from", "first", "--gpu", "h100", "-o", "second")
    assert "with joins=2" in cli("bundle", "--list", "second").stdout
    flags = ("--head-dim", 16, "--gpu", "h100", "--schedule", "joins=2", "-o", "third")
    cli.refuses("bundle", *flags, says="no kernel takes joins=2")


def test_key_weights_under_a_score_leave_the_output_to_tma(cli):
    flags = "--key-weights", "--score", "s * 2", "--schedule", "storeColumns=64;"
    assert "storeAsync(outMap" in cli("emit", "--gpu", "h100", *flags).stdout
