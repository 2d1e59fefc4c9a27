"""Hashes source files by what they do, so that a comment or a file's place counts for nothing."""

import ast
import inspect
import re
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse
from pathlib import Path
from types import ModuleType

from tunebench.files import digest

C_LITERAL = rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
C_LITERAL_OR_COMMENT = re.compile(rb"(%b)|//.*|/\*[\s\S]*?\*/" % C_LITERAL)


def _is_inert(node: object) -> bool:
    """Whether it is a docstring, or says only where in this package a name comes from."""
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
        case ast.ImportFrom(str(module)):
            return module.partition(".")[0] == "tunebench"
    return False


def _words(node: object, found: list[str]) -> list[str]:
    """As `ast.dump`, without the empty fields, which differ between versions of Python."""
    if isinstance(node, list):
        for each in filterfalse(_is_inert, node):
            _words(each, found)
    elif isinstance(node, ast.AST):
        found.append(type(node).__name__)
        for field, value in ast.iter_fields(node):
            if value is not None and value != []:
                found.append(field)
                _words(value, found).append(";")
    else:
        found.append(ascii(node))
    return found


@cache
def _hash_of(suffix: str, content: bytes) -> bytes:
    if suffix == ".py":
        content = " ".join(_words(ast.parse(content), [])).encode()
    elif suffix in (".cu", ".cuh", ".h"):
        lines = C_LITERAL_OR_COMMENT.sub(lambda found: found[1] or b" ", content).splitlines()
        content = b"\n".join(filter(None, map(bytes.strip, lines)))
    return digest([content]).encode()


def code_hash(files: Iterable[Path]) -> str:
    return digest(sorted(_hash_of(file.suffix, file.read_bytes()) for file in set(files)))


@cache
def files_behind(module: ModuleType, package: str) -> frozenset[Path]:
    """A module's file, and those of the modules in `package` that it draws on."""
    found, pending = {module}, [module]
    while pending:
        used = filter(None, map(inspect.getmodule, vars(pending.pop()).values()))
        inner = {each for each in used if each.__name__.startswith(f"{package}.")}
        pending += inner - found
        found |= inner
    return frozenset(Path(inspect.getfile(each)) for each in found)
