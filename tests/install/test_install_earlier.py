"""Programs that were written for an earlier attnc.h, and built with it or with today's."""

import re
import shutil
from pathlib import Path

import pytest

EARLIER = Path(__file__).parent / "earlier"
HEADER = (EARLIER / "attnc/attnc.h").read_text()
STRUCT = re.compile(r"typedef struct (\w+) {(.*?)}", re.DOTALL)

LIST_PARAMETERS = r"""
#include <attnc/attnc.h>
#include <stdio.h>

int main(void) {
  const attnc_attention_options options = {
      .struct_size = sizeof options, .head_size = 32, .key_layout = ATTNC_KEYS_CACHE,
      .key_format = {ATTNC_CODES_INT8, ATTNC_SCALES_GROUP, 16}};
  const attnc_compile_options target = {sizeof target, {ATTNC_DEVICE_CPU}};
  attnc_graph* graph;
  attnc_kernel* kernel;
  if (attnc_graph_create_attention(&options, &graph) || attnc_compile(graph, &target, &kernel))
    return puts(attnc_last_error()), 1;
  for (size_t index = 0; index < 4; ++index) {
    struct { attnc_parameter it; int next; } read = {.next = 7};
    if (attnc_kernel_parameter(kernel, index, &read.it) || read.next != 7) return 2;
    printf("%s:%dx%d ", read.it.name, (int)read.it.shape[3].factor, read.it.dtype.bits);
  }
}
"""


@pytest.fixture(scope="module")
def cc():
    return shutil.which("clang-22") or shutil.which("cc") or pytest.skip("needs a C compiler")


def fields(body):
    return re.findall(r"(\w+)(?:\[\d+\])?;", body)


def test_every_field_constant_and_function_is_as_it_was(run, cc, root, tmp_path):
    today = root / "runtime/include/attnc/attnc.h"
    now = dict(STRUCT.findall(re.sub(r"/\*.*?\*/", "", today.read_text(), flags=re.DOTALL)))
    conditions = [f"{name} == OLD_{name}" for name in re.findall(r"(ATTNC_\w+) =", HEADER)]
    for name, body in STRUCT.findall(HEADER):
        old = fields(body)
        for field in old:
            conditions += [
                f"offsetof({name}, {field}) == offsetof(OLD_{name}, {field})",
                f"sizeof((({name}*)0)->{field}) == sizeof(((OLD_{name}*)0)->{field})",
            ]
        # An earlier program's padding may hold anything, so no field that is read may lie there.
        added = set(fields(now[name])) - {*old, "reserved"}
        conditions += [f"offsetof({name}, {field}) >= sizeof(OLD_{name})" for field in added]
        if old[0] != "struct_size" and name != "attnc_parameter":
            conditions.append(f"sizeof({name}) == sizeof(OLD_{name})")
    functions = re.findall(r"(?m)^ATTNC_API [^;]+;", HEADER)
    assert len(conditions) > 200 and len(functions) > 25
    source = [
        f'#include "{today}"',
        *functions,  # C refuses a second declaration of another type
        re.sub(r"\b(?=attnc_|ATTNC_)", "OLD_", HEADER),
        *(f'_Static_assert({each}, "{each}");' for each in conditions),
    ]
    (tmp_path / "check.c").write_text("\n".join(source))
    run(cc, "-std=c11", "-fsyntax-only", tmp_path / "check.c")


@pytest.mark.parametrize("headers", [EARLIER, "runtime/include"], ids=["binary", "source"])
def test_a_program_runs_on_todays_library(run, cc, root, build_dir, tmp_path, headers):
    def output_of(source):
        flags = [f"-I{root / headers}", "-Werror", f"-L{build_dir / 'lib'}", "-lattnc"]
        run(cc, source, *flags, "-o", tmp_path / "program")
        return run(tmp_path / "program", LD_LIBRARY_PATH=build_dir / "lib")

    (tmp_path / "list.c").write_text(LIST_PARAMETERS)
    assert output_of(tmp_path / "list.c") == "q:32x16 k:32x8 v:32x16 k_scales:2x32 "
    assert "are 2, 3 and 6" in output_of(root / "examples/attend.c")
