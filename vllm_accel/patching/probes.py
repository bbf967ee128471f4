"""Questions that a patch asks of upstream's code. An `expect_*` raises Misfit."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from vllm_accel.patching.patch import Misfit


def defined_in(module: ModuleType, function: Callable[..., Any]) -> FunctionType:
    """The module's own function, from under whatever wrappers others have put around it."""
    candidates: list[Any] = [function]
    for candidate in candidates:
        if not isinstance(candidate, FunctionType):
            continue
        if candidate.__globals__ is vars(module):
            return candidate
        inner = [getattr(candidate, "__wrapped__", None)]
        inner += inspect.getclosurevars(candidate).nonlocals.values()
        candidates += [each for each in inner if all(each is not seen for seen in candidates)]
    raise Misfit(f"{function.__name__} has been replaced by {function.__module__}")


def names_used(function: Callable[..., Any]) -> frozenset[str]:
    """The globals and attributes that a function's body mentions."""
    return frozenset(name for code in _codes(function) for name in code.co_names)


def constants_used(function: Callable[..., Any]) -> tuple[Any, ...]:
    return tuple(constant for code in _codes(function) for constant in code.co_consts)


def expect_parameters(function: Callable[..., Any], *names: str) -> None:
    missing = [name for name in names if name not in inspect.signature(function).parameters]
    if missing:
        raise Misfit(f"{function.__qualname__} takes no {', '.join(missing)}")


def expect_fingerprint(function: Callable[..., Any], *known: str, mentioning: str = "") -> None:
    found = fingerprint(function, mentioning)
    if found not in known:
        raise Misfit(f"{function.__qualname__} has changed (its fingerprint is {found})")


def fingerprint(function: Callable[..., Any], mentioning: str = "") -> str:
    """A digest of a function's logic, or of only the statements that use the name `mentioning`.

    It is the same on every Python, and blind to layout, comments, annotations and all text.
    """
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    assert isinstance(definition, ast.FunctionDef)
    statements = [list(_tokens(statement)) for statement in definition.body]
    kept = [each for each in statements if each and (not mentioning or mentioning in each)]
    return hashlib.sha256(repr(kept).encode()).hexdigest()[:12]


def _codes(function: Callable[..., Any]) -> list[CodeType]:
    codes = [inspect.unwrap(function).__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _tokens(node: ast.AST) -> Iterator[str]:
    if _is_text(node):
        return
    yield type(node).__name__
    for field, value in ast.iter_fields(node):
        if field == "annotation":
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, ast.AST):
                yield from _tokens(item)
            elif item is not None:
                yield str(item)
    yield ")"


def _is_text(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return _is_text(node.value)
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    return isinstance(node, ast.JoinedStr)
