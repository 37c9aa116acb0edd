"""A row's tests, from the layouts in which data sets hold them. They are parsed here, and run only in the sandbox."""

import ast
import builtins
import contextlib
import json
import re
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlreason.sandbox.bubblewrap import PACKAGES

COLUMNS = ("tests", "test_list", "test", "test_cases", "input_output", "verification_info")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")  # CodeContests has all three
# APPS wraps some expected values in a list of one, and JSON has no tuples and only texts as keys.
_CALLS = """
import json as _json, math as _math
def _same(ours, theirs):
    if type(ours) is type(theirs) is list:
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if type(ours) is type(theirs) is dict:
        return ours.keys() == theirs.keys() and all(_same(ours[key], theirs[key]) for key in theirs)
    if _tolerance and type(theirs) is float and type(ours) in (int, float):
        return _math.isclose(ours, theirs, rel_tol=_tolerance, abs_tol=_tolerance)
    return ours == theirs
for _arguments, _expected in _json.loads({cases!r}):
    _result = _json.loads(_json.dumps({function}(*_arguments)))
    assert _same(_result, _expected) or _same([_result], _expected)
"""
# What LeetCode imports for a program. It goes among the built-ins, so that `math.gcd` cannot pass for the solution.
_PRELUDE = """
exec('''
import bisect, builtins, collections, functools, heapq, itertools, math, operator, random, re, string, sys, typing
for _module in (typing, bisect, collections, functools, heapq, itertools, math):
    exec(f"from {_module.__name__} import *")
vars(builtins).update(globals() | vars(builtins))
''', {})
"""
# What tests compare with, and often leave to the program to import.
_OWN = {
    "np": "import numpy as np",
    "isclose": "from math import isclose",
    **{name: f"from numpy import {name}" for name in ("allclose", "array_equal", "array_equiv")},
    **{
        f"assert_{name}": f"from numpy.testing import assert_{name}"
        for name in ("allclose", "equal", "almost_equal", "array_equal", "array_almost_equal")
    },
}
_HOOK = re.compile(r"__\w+__|(setUp|tearDown|asyncSetUp|asyncTearDown)(Class)?|(setup|teardown)_(method|class)")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Unusable(Exception):
    """Why a row's tests cannot be run."""


@dataclass(frozen=True)
class Asserts:
    code: str
    names: tuple[str, ...]  # what the program must supply
    stub: str = ""  # HumanEval's prompt: imports, helpers and the head of the function
    entry_point: str = ""
    imported: tuple[str, ...] = ()  # what the tests take from the module `solution`
    collected: tuple[str, ...] = ()  # the test functions and classes to run after the code
    prelude: str = ""  # runs before the program


@dataclass(frozen=True)
class Pairs:
    cases: tuple[tuple[str, str], ...]  # a standard input, and the output that is expected


def read_suite(row: Mapping[str, Any]) -> Asserts | Pairs | None:
    """None if the row has no tests."""
    if name := next((name for name in COLUMNS if _filled(row.get(name))), None):
        cell = _unwrapped(row[name])
        if name == "test_list" and _is_code(cell) and _filled(row.get("test")):  # MBPP+ has its harder tests there
            cell = [_text(cell), _text(_unwrapped(row["test"]))]
        return _suite(cell, row)
    cases = [case for name in _CONTEST_COLUMNS if _filled(row.get(name)) for case in _cases(_unwrapped(row[name]))]
    return _pairs(cases) if cases else None


def _filled(cell: Any) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else isinstance(cell, list | dict) and cell)


def _unwrapped(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("{", "[")):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError) as error:
            raise Unusable(f"its tests begin like JSON, but cannot be read ({error!s:.80})") from None
    if isinstance(cell, dict) and (language := cell.get("language")) and not str(language).lower().startswith("py"):
        raise Unusable(f"its tests are for {language!r:.40}, and only Python runs")
    return _unwrapped(cell["test_cases"]) if isinstance(cell, dict) and "test_cases" in cell else cell


def _is_code(cell: Any) -> bool:
    return isinstance(cell, str) or (isinstance(cell, list) and all(isinstance(item, str) for item in cell))


def _suite(cell: Any, row: Mapping[str, Any]) -> Asserts | Pairs:
    if _is_code(cell):
        parts = (row.get("test_imports"), row.get("test_setup_code"), cell)
        return _asserts("\n".join(_text(part) for part in parts if _filled(part)), row)
    cases = _cases(cell)
    if not (function := (cell if isinstance(cell, dict) else cell[0]).get("fn_name") or row.get("entry_point")):
        return _pairs(cases)
    if not (cases and str(function).isidentifier() and all(isinstance(arguments, list) for arguments, _ in cases)):
        raise Unusable(
            "with 'fn_name' or 'entry_point', the tests need a function's name and a list of arguments as each input "
            "(without either, an input is standard input)"
        )
    code = _CALLS.format(cases=json.dumps(cases, default=str), function=function)
    return Asserts(code, (function,), _stub(row, function), function, prelude=_PRELUDE)


def _cases(cell: Any) -> list[tuple[Any, Any]]:
    if isinstance(cell, list) and all(isinstance(case, dict) and case.keys() >= {"input", "output"} for case in cell):
        return [(case["input"], case["output"]) for case in cell]
    if isinstance(cell, dict):
        inputs, outputs = (cell.get(f"{side}s", cell.get(side)) for side in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise Unusable(f"its tests have {len(inputs)} inputs and {len(outputs)} outputs")
            return list(zip(inputs, outputs, strict=True))
    raise Unusable(f"its tests, {cell!r:.60}, are neither asserts nor pairs of 'input' and 'output'")


def _text(value: Any) -> str:
    """A list holds lines."""
    if value is None or isinstance(value, dict):
        raise Unusable(f"its tests hold {value!r:.40} in place of a text")
    return "\n".join(map(_text, value)) if isinstance(value, list) else str(value)


def _pairs(cases: list[tuple[Any, Any]]) -> Pairs:
    texts = tuple((_text(given), _text(expected)) for given, expected in cases)
    if not any(expected.strip() for _, expected in texts):
        raise Unusable("none of its tests expects any output, so an empty program would pass")
    return Pairs(texts)


def _asserts(code: str, row: Mapping[str, Any]) -> Asserts:
    code = re.sub(r"\bfrom +solution +import +\*", "pass", code)  # the program supplies the free names anyway
    tree, entry_point = _parse(code), str(row.get("entry_point") or "")
    if not _has_assert(tree):
        raise Unusable("its tests have no assert statement")
    if entry_point and any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body):
        code += f"\ncheck({entry_point})"
        tree.body += _parse(f"check({entry_point})").body
    collected, run = _collect(tree)
    if idle := _never_called(tree, run):
        fix = (
            "a function `check` needs the column 'entry_point'"
            if idle.name == "check"
            else "call it, or give it a name of its own that begins with `test`, no parameters, and no class but a "
            "`Test...` or a `unittest.TestCase`"
        )
        raise Unusable(f"nothing calls `{idle.name}` on line {idle.lineno}, so its asserts would not run; {fix}")
    free, imported = _free_names(code), set(_imports(tree))
    if missing := (imported | (free & {"pytest"})) - {*sys.stdlib_module_names, *PACKAGES, "solution"}:
        raise Unusable(f"its tests import {min(missing)}, which is not in the sandbox")
    # A program that supplied `abs`, `math` or `isclose` could bend the tests, so those are always the tests' own.
    owners = {
        node.value.id for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
    }
    own = _OWN | {module: f"import {module}" for module in owners & {*sys.stdlib_module_names, *PACKAGES}}
    if re.search(r"\b[ar]tol *=", code) and not re.search(r"\b(abs|rel)_tol *=", code):
        own["isclose"] = "from numpy import isclose"
    names = (free - {*own, *vars(builtins)}) | (free & {entry_point})
    if not names and "solution" not in imported and not (names := _called_built_in(tree) & free):
        raise Unusable("its tests use nothing that a program could define")
    stub = _stub(row, entry_point)
    unbound = (free & own.keys()) - names - _bound_names(stub)
    whole = "\n".join([*(own[name] for name in sorted(unbound)), code])
    return Asserts(whole, tuple(sorted(names)), stub, entry_point, tuple(_from_solution(tree)), collected)


def _stub(row: Mapping[str, Any], entry_point: str) -> str:
    if entry_point and isinstance(prompt := row.get("prompt"), str) and f"def {entry_point}(" in prompt:
        with contextlib.suppress(Unusable):  # a prompt in prose may quote the function too
            _parse(prompt)
            _scopes(prompt)
            return prompt
    return ""


def _has_assert(tree: ast.AST) -> bool:
    """Calls such as `self.assertEqual` and `assert_allclose` count."""
    return any(
        isinstance(node, ast.Assert) or (isinstance(node, ast.Call) and _name(node.func).startswith("assert"))
        for node in ast.walk(tree)
    )


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _collect(tree: ast.Module) -> tuple[tuple[str, ...], list[_Function]]:
    """The names of the tests that pytest would find and run without fixtures, and their functions and methods."""

    def defined(body: list[ast.stmt]) -> dict[str, Any]:
        return {node.name: node for node in body if isinstance(node, _Function | ast.ClassDef)}  # the last one stays

    def is_test(node: ast.AST, parameters: int) -> bool:
        if not (isinstance(node, _Function) and node.name.startswith("test")):
            return False
        return len(node.args.posonlyargs + node.args.args) - len(node.args.defaults) <= parameters

    def lineage(node: ast.ClassDef) -> list[ast.ClassDef]:
        bases = (top.get(_name(base)) for base in node.bases)
        earlier = (base for base in bases if isinstance(base, ast.ClassDef) and base.lineno < node.lineno)
        return [node, *(ancestor for base in earlier for ancestor in lineage(base))]

    top, found = defined(tree.body), {}
    for name, node in top.items():
        if is_test(node, 0):
            found[name] = [node]
        elif isinstance(node, ast.ClassDef):
            classes = lineage(node)
            methods = [m for c in classes for m in defined(c.body).values() if m.name.startswith("test")]
            if any(_name(base).endswith("TestCase") for c in classes for base in c.bases) or (
                name.startswith("Test") and all(is_test(method, 1) for method in methods)
            ):
                found[name] = methods
    return tuple(name for name in found if found[name]), [test for tests in found.values() for test in tests]


def _never_called(tree: ast.Module, run: list[_Function]) -> _Function | None:
    """A function with asserts that nothing leads to. EvalPlus leaves a helper `assertion` unused, which is no test."""
    idle = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    mentioned: set[str] = set()
    reached: list[ast.AST] = [tree]
    while reached:
        while reached:
            mentioned.add(_name(node := reached.pop()))
            reached += (child for child in ast.iter_child_nodes(node) if not isinstance(child, _Function))
        reached = [f for f in idle if f in run or f.name in mentioned or _HOOK.fullmatch(f.name)]
        idle = [f for f in idle if f not in reached]
    return next((f for f in idle if _has_assert(f) and not f.name.startswith("assert")), None)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            yield
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Unusable(f"its tests are not valid Python ({error})") from None


def _parse(code: str) -> ast.Module:
    with _reading():
        return ast.parse(code, "tests")


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((getattr(node, "module", None) or alias.name).partition(".")[0] for alias in node.names)


def _from_solution(tree: ast.Module) -> Iterator[str]:
    aliases = {n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias) and n.name == "solution"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module == "solution":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and _name(node.value) in aliases:
            yield node.attr


def _scopes(code: str) -> list[symtable.SymbolTable]:
    """The module's comes first."""
    with _reading():
        scopes = [symtable.symtable(code, "tests", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
    return scopes


def _bound_names(code: str) -> set[str]:
    top, *inner = _scopes(code)
    symbols = [*top.get_symbols(), *(s for scope in inner for s in scope.get_symbols() if s.is_declared_global())]
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def _free_names(code: str) -> set[str]:
    """The global names that are used and never bound."""
    symbols = (symbol for scope in _scopes(code) for symbol in scope.get_symbols())
    return {s.get_name() for s in symbols if s.is_global() and not s.is_local()} - _bound_names(code)


def _called_built_in(tree: ast.Module) -> set[str]:
    """MBPP asks for a function named `sum`. Where all names are built in, the innermost call is the program's."""
    first = next((n for n in ast.walk(tree) if isinstance(n, ast.Assert | ast.Expr) and _has_assert(n)), tree)
    called = [
        node.func.id for node in ast.walk(first) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    ]
    return set(called[-1:])
