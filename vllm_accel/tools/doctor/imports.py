"""Makes the imports that our code would make only as it runs, without running it.

They are found in the source, so no list can go stale. A function counts once code that counts has
named it. So one that only some release of vLLM calls, or that a probe rules out here, never does.
"""

import ast
import builtins
import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path
from types import ModuleType

Scope = dict[str, object]

PROBES = {"find_spec", "hasattr", "getattr"}
IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


def failures(module: str, package: str = "vllm_accel") -> list[str]:
    """Why each import fails that this module's functions lead to. Only `package` is read."""
    try:
        start = importlib.import_module(module)
    except Exception as error:
        return [cause(error)]
    walk = _Walk(package)
    walk.enter(start)
    walk.named |= {each.name for each, scope in walk.functions if scope["__name__"] == module}
    while due := next((each for each in walk.functions if each[0].name in walk.named), None):
        walk.functions.remove(due)
        walk.block(due[0].body, dict(due[1]))
    return list(dict.fromkeys(walk.failures))


def cause(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


class _Walk:
    def __init__(self, package: str) -> None:
        self.package, self.required = package, {package, "vllm", *_requirements()}
        self.entered: set[ModuleType] = set()
        self.functions: list[tuple[ast.FunctionDef, Scope]] = []
        self.named = {"__init__", "__post_init__", "__enter__", "__exit__", "__call__"}
        self.failures: list[str] = []

    def enter(self, module: ModuleType) -> None:
        if module.__name__.partition(".")[0] != self.package or module in self.entered:
            return
        self.entered.add(module)
        if (file := Path(getattr(module, "__file__", None) or "")).suffix == ".py":
            self.block(ast.parse(file.read_bytes()).body, dict(vars(module)))

    def block(self, nodes: Iterable[ast.AST], scope: Scope, sure: bool = True) -> None:
        """Unless they are `sure` to run, calls are followed but a failed import is let be."""
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                error = self._import(node, scope)
                if error and sure and self._matters(error):
                    self.failures.append(cause(error))
            elif isinstance(node, ast.FunctionDef):
                self.functions.append((node, scope))
            elif isinstance(node, ast.If | ast.IfExp):
                if not self._goes_on_after(node, scope, sure):
                    return
            elif isinstance(node, ast.Try):
                self._try(node, scope, sure)
            elif not (isinstance(node, ast.With) and _names(*node.items) & IMPORT_ERRORS):
                self.named.add(_name(node))
                inside = sure and not isinstance(node, ast.match_case)
                self.block(ast.iter_child_nodes(node), scope, inside)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> Exception | None:
        try:
            exec(ast.unparse(node), scope)
        except Exception as error:
            return error
        within = getattr(node, "module", None)
        self.named |= {each.name for each in node.names if each.asname}
        for name in (within, *(f"{within}.{x.name}" if within else x.name for x in node.names)):
            if name in sys.modules:
                self.enter(sys.modules[name])
        return None

    def _matters(self, error: Exception) -> bool:
        """Not if all that is missing is an extra, or another vendor's package."""
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        return not missing or "." in missing or missing in self.required

    def _goes_on_after(self, node: ast.If | ast.IfExp, scope: Scope, sure: bool) -> bool:
        self.block([node.test], scope, sure)
        branches = [x if isinstance(x, list) else [x] for x in (node.body, node.orelse)]
        answer = _answer(node.test, scope)
        if answer is None and _hangs_on_input(node.test, scope):
            for branch in branches:
                self.block(branch, scope, sure=False)
            return True
        if answer is not None:
            branches = [branches[0 if answer else 1]]
            self.block(branches[0], scope, sure)
        return not any(isinstance(x, ast.Return | ast.Raise) for each in branches for x in each)

    def _try(self, node: ast.Try, scope: Scope, sure: bool) -> None:
        """What matters of a guarded import is the one that takes its place."""
        guards = [each for each in node.handlers if _names(each.type) & IMPORT_ERRORS]
        imports = (each for each in node.body if isinstance(each, ast.Import | ast.ImportFrom))
        if not guards:
            catches_all = "Exception" in _names(*(each.type for each in node.handlers))
            self.block(node.body, scope, sure and not catches_all)
            self.block(node.handlers, scope, sure=False)
            self.block(node.orelse, scope, sure)
        elif any(self._import(each, scope) for each in imports):
            self.block(guards[0].body, scope, sure)
        else:
            self.block(node.orelse, scope, sure)
        self.block(node.finalbody, scope, sure)


def _answer(test: ast.expr, scope: Scope) -> bool | None:
    """Of a condition that asks only about what is installed, and so is safe to ask."""
    if all(_name(each.func) in PROBES for each in ast.walk(test) if isinstance(each, ast.Call)):
        with suppress(Exception):  # It needs an argument or a local.
            return bool(eval(ast.unparse(test), scope))
    return None


def _hangs_on_input(test: ast.expr, scope: Scope) -> bool:
    """If not, it may be asking which release this is, and neither branch can be counted on."""
    variables = {each.id for each in ast.walk(test) if isinstance(each, ast.Name)}
    return bool(variables - scope.keys() - vars(builtins).keys()) and not _names(test) & PROBES


def _name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _names(*nodes: ast.AST | None) -> set[str]:
    return {_name(each) for node in nodes if node for each in ast.walk(node)}


def _requirements() -> Iterable[str]:
    for package in ("vllm", "vllm-accel"):
        with suppress(PackageNotFoundError):
            plain = (each for each in requires(package) or () if ";" not in each)
            yield from (re.split(r"[^\w-]", each)[0].replace("-", "_") for each in plain)
