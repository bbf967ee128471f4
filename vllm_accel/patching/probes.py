"""Questions that a patch asks of upstream's code. An `expect_*` raises Misfit."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any


class Misfit(Exception):
    """Upstream's code is not what the patch was written for."""


def defined_in(module: ModuleType, function: Callable[..., Any]) -> FunctionType:
    """Find the module's own function, from under whatever wrappers others have put around it."""
    candidates: list[Any] = [function]
    for candidate in candidates:
        if not isinstance(candidate, FunctionType):
            continue
        if candidate.__globals__ is vars(module):
            return candidate
        inner = [getattr(candidate, "__wrapped__", None)]
        inner += inspect.getclosurevars(candidate).nonlocals.values()
        candidates += [held for held in inner if all(held is not seen for seen in candidates)]
    raise Misfit(f"{function.__name__} has been replaced by {function.__module__}")


def names_used(function: Callable[..., Any]) -> frozenset[str]:
    """List the globals and attributes that a function's body mentions."""
    codes = _codes(inspect.unwrap(function).__code__)
    return frozenset(name for code in codes for name in code.co_names)


def constants_used(function: Callable[..., Any]) -> tuple[Any, ...]:
    codes = _codes(inspect.unwrap(function).__code__)
    return tuple(constant for code in codes for constant in code.co_consts)


def expect_parameters(function: Callable[..., Any], *names: str) -> None:
    missing = [name for name in names if name not in inspect.signature(function).parameters]
    if missing:
        raise Misfit(f"{function.__qualname__} takes no {', '.join(missing)}")


def expect_fingerprint(function: Callable[..., Any], *known: str, mentioning: str = "") -> None:
    digest = fingerprint(function, mentioning)
    if digest not in known:
        raise Misfit(f"{function.__qualname__} has changed (its fingerprint is {digest})")


def fingerprint(function: Callable[..., Any], mentioning: str = "") -> str:
    """Digest a function's logic, or only the statements that use the name `mentioning`.

    It is the same on every Python, and blind to layout, comments, annotations and all text.
    """
    statements = [list(_tokens(node, _is_text)) for node in _definition(function).body]
    return _digest([node for node in statements if node and (not mentioning or mentioning in node)])


def call_fingerprint(module_class: type) -> str:
    """Digest the code that runs when a torch module is called, short of its submodules'.

    Unlike `fingerprint`, it sees defaults and strings. It is as blind to the rest.
    """
    definitions = [_definition(code.__code__) for code in _reached(module_class)]
    return _digest([list(_tokens(code, _is_remark)) for code in definitions])


def _reached(owner: type) -> list[FunctionType]:
    """List a class's forward, and in turn each method and neighbouring function that one names."""
    reached: list[FunctionType] = []
    pending = [inspect.getattr_static(owner, name) for name in ("__call__", "forward")]
    for member in pending:
        if isinstance(member, property):
            pending.append(member.fget)
        elif hasattr(member, "__wrapped__"):
            pending.append(member.__wrapped__)
        if (
            not isinstance(member, FunctionType)
            or member in reached
            or _package(member)[:1] == ["torch"]
        ):
            continue
        reached.append(member)
        names = sorted({name for code in _codes(member.__code__) for name in code.co_names})
        named = [member.__globals__.get(name) for name in names]
        pending += [x for x in named if inspect.isfunction(x) and _package(x) == _package(member)]
        # Every base's method of that name, since super() may lead to any of them.
        classes = [base for x in (owner, *named) if inspect.isclass(x) for base in x.__mro__]
        pending += [vars(base)[name] for name in names for base in classes if name in vars(base)]
    return reached


def _package(function: FunctionType) -> list[str]:
    """Name its package. This avoids __module__, which a wrapper copies from what it wraps."""
    return function.__globals__.get("__name__", "").split(".")[:-1]


def _definition(code: Callable[..., Any] | CodeType) -> ast.FunctionDef:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition


def _digest(tokens: list[list[str]]) -> str:
    return hashlib.sha256(repr(tokens).encode()).hexdigest()[:12]


def _codes(outer: CodeType) -> list[CodeType]:
    codes = [outer]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return codes


def _tokens(node: ast.AST, ignored: Callable[[ast.AST], bool]) -> Iterator[str]:
    if ignored(node):
        return
    yield type(node).__name__
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns"):
            continue
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, ast.AST):
                yield from _tokens(item, ignored)
            elif item is not None:
                yield str(item)
    yield ")"


def _is_text(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return _is_text(node.value)
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str)
    return isinstance(node, ast.JoinedStr)


def _is_remark(node: ast.AST) -> bool:
    """Tell whether this is a docstring, or a statement that can only stop the call."""
    is_docstring = isinstance(node, ast.Expr) and _is_text(node)
    return is_docstring or isinstance(node, ast.Assert | ast.Raise)
