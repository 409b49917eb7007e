"""Finds attention layers in a package's source, and tells those apart whose code differs."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

_ATTENDS = re.compile(r"softmax|scaled_dot_product_attention|dispatch_attention_fn", re.IGNORECASE)
_NAMES = re.compile("Attention|Attn|MHSA|GPSA")
_OTHERS = re.compile("Flash|Sdpa|Deformable|Mixin")  # not eager, or with no queries and keys
_SHARED = "eager_attention_forward"


def _code_of(function: ast.FunctionDef) -> str:
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return "\n".join(map(ast.unparse, body))


def attention_classes(path: Path) -> Iterator[tuple[str, str]]:
    """Each one's name, and the code that computes its attention."""
    text = path.read_text(encoding="utf-8")
    if not _ATTENDS.search(text):
        return
    tree = ast.parse(text).body
    shared = [_code_of(x) for x in tree if isinstance(x, ast.FunctionDef) and x.name == _SHARED]
    for kind in (x for x in tree if isinstance(x, ast.ClassDef)):
        if not _NAMES.search(kind.name) or _OTHERS.search(kind.name):
            continue
        methods = [x for x in kind.body if isinstance(x, ast.FunctionDef) and x.name != "__init__"]
        code = "\n".join(map(_code_of, methods))
        if shared and _SHARED in code:
            yield kind.name, shared[0]
        elif _ATTENDS.search(code):
            yield kind.name, code
