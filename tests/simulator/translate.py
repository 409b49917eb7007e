"""Compiles emitted CUDA into a shared library for the simulator.

To try a change in it, set SIMULATOR_EDIT to `OLD => NEW`.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from ptx import NotModelledError, as_calls

_ROOT = Path(__file__).resolve().parents[2]
_KEYWORDS = [
    "__device__=",
    "__global__=",
    "__grid_constant__=",
    "__forceinline__=inline",
    "__launch_bounds__(...)=",
    "__align__(n)=__attribute__((aligned(n)))",
    "_Pragma(x)=",
]
# As on a GPU, integers wrap and conversions saturate. Each load and store calls GlobalMemory.cpp.
_FLAGS = [
    *("-std=c++17", "-O1", "-w", "-Wno-narrowing", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off"),
    *("-fwrapv", "-fno-strict-float-cast-overflow"),
    *("-fsanitize-coverage=func,trace-loads,trace-stores", "-fno-sanitize-link-runtime"),
]
_EXPORT = 'extern "C" [[gnu::visibility("default")]]'


def _edited(cuda: str) -> str:
    old, arrow, new = os.environ.get("SIMULATOR_EDIT", "").partition(" => ")
    return cuda.replace(old, new) if arrow else cuda


def _with_places(kernel: str, first_line: int) -> str:
    """Has each statement, outside the lambdas, say that it is running."""
    lines, indent, lambda_end, is_start = [], "", "", False
    for number, line in enumerate(kernel.splitlines(), first_line):
        text = line.strip()
        if role := re.fullmatch(r"// The (\w+) role\.", text):
            line = f'sim::enterRole("{role[1]}");'
        elif lambda_end:
            lambda_end = "" if line.startswith(lambda_end) else lambda_end
        else:
            if is_start and (start := re.match(r"( +)\w", line)):
                indent = start[1]
                line = f'sim::reach(R"text(line {number}: {text})text");{line}'
            lambda_end = indent + "}" if "[&]" in text else ""
        if not text.startswith("//"):
            is_start = text.endswith((";", "{", "}"))
        lines.append(line)
    return "\n".join(lines)


def _with_entries(cuda: str) -> str:
    def with_entry(kernel: re.Match[str]) -> str:
        code = _with_places(kernel[0], 1 + cuda.count("\n", 0, kernel.start()))
        name = kernel[1]
        return f"{code} {_EXPORT} void simulated_{name}(void** p) {{ sim::call({name}, p); }}"

    kernels = r'^extern "C" __global__ void (?:__launch_bounds__\S* \S*\s)?(\w+)\(.*?^\}$'
    return re.sub(kernels, with_entry, cuda, flags=re.MULTILINE | re.DOTALL)


def _without_asm(code: str) -> str:
    tokens = re.compile(r'"((?:\\.|[^"\\])*)"|[():]')
    parts: list[str] = []
    done = 0
    for statement in re.finditer(r"\basm\s*(?:volatile\s*)?\(", code):
        text, bindings, strings, depth, in_text = "", [], "", 1, True
        for token in tokens.finditer(code, statement.end()):
            depth += {"(": 1, ")": -1}.get(token[0], 0)
            if depth == 0:
                break
            if (token[0], depth) == ("(", 2):
                start = token.end()
            elif (token[0], depth) == (")", 1):
                bindings.append((strings, code[start : token.start()]))
                strings = ""
            elif (token[0], depth) == (":", 1):
                in_text = False
            elif depth == 1 and in_text:
                text += token[1]
            elif depth == 1:
                strings += token[1]
        parts += code[done : statement.start()], as_calls(text, bindings)
        done = token.end()
    return "".join(parts) + code[done:]


def _with_shared_variables(code: str) -> str:
    code = re.sub(r"extern __shared__ .*?(\w+)\[\];", r"const void* \1 = nullptr;", code)
    return re.sub(
        r"__shared__ (\w+) (\w+)((?:\[\w+\])*);",
        r'using \2Type = \1\3; auto& \2 = *(\2Type*)sim::sharedVariable("\2", sizeof(\2Type));',
        code,
    )


def as_host_code(cuda: str, compiler: str, architecture: int) -> str:
    macros = [f"-D{macro}" for macro in (*_KEYWORDS, f"__CUDA_ARCH__={10 * architecture}")]
    command = [compiler, "-E", "-P", "-w", "-xc++", "-", *macros]
    code = subprocess.check_output(command, input=cuda, text=True)
    return '#include "tests/simulator/Cuda.h"\n' + _with_shared_variables(_without_asm(code))


def translated(cuda: str, compiler: str, architecture: int) -> str:
    return f"""{as_host_code(_with_entries(cuda), compiler, architecture)}
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start, _end;
{_EXPORT} const char* const simulatedExtent[]{{&__ehdr_start, &_end}};
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", required=True, help="Clang")
    parser.add_argument("--simulator", required=True, help="its library")
    parser.add_argument("--gpu-architecture", required=True, help="such as sm_90a")
    parser.add_argument("source", type=Path)
    parser.add_argument("library")
    args = parser.parse_args()
    architecture = int(args.gpu_architecture.removeprefix("sm_").rstrip("af"))
    try:
        code = translated(_edited(args.source.read_text()), args.compiler, architecture)
    except NotModelledError as error:
        sys.exit(str(error))
    command = [args.compiler, *_FLAGS, f"-I{_ROOT}", args.simulator, "-xc++", "-"]
    sys.exit(subprocess.run([*command, "-o", args.library], input=code, text=True).returncode)


if __name__ == "__main__":
    main()
