"""Changes to upstream's objects, recorded so that they can be checked and undone."""

import functools
import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from vllm_accel import guard

Original = Callable[..., Any]
"""A function of upstream's, as its wrapper gets it."""
Wrapper = Callable[..., Any]
"""Called as `wrapper(original, *args, **kwargs)`."""

_ABSENT: Any = object()


@dataclass(frozen=True, eq=False)
class Edit:
    """One attribute of an object, or one item of a mapping, and what it held before."""

    owner: Any
    name: str
    before: Any
    after: Any
    is_wrapper: bool = False

    def __str__(self) -> str:
        owner = getattr(self.owner, "__qualname__", None) or getattr(self.owner, "__name__", None)
        return f"{owner}.{self.name}" if owner else self.name

    def collides_with(self, other: "Edit") -> bool:
        """Two wrappers do not collide, since each calls what it found."""
        same = self.owner is other.owner and self.name == other.name
        return same and not (self.is_wrapper and other.is_wrapper)

    def in_place(self) -> bool:
        return _read(self.owner, self.name) is self.after

    def in_force(self) -> bool:
        """Also under someone's wrapper, as vllm-ascend puts around functions that we wrap."""
        return _encloses(_read(self.owner, self.name), self.after, depth=4)


class Edits:
    """What one patch changes. Nothing is written until `commit`."""

    def __init__(self, part: str = "") -> None:
        """`part` names the patch to the guard. Without it, wrappers are not guarded."""
        self._part = part
        self.planned: list[Edit] = []

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute that exists, so that a misspelt name cannot pass."""
        inspect.getattr_static(owner, name)
        self._plan(owner, name, value)

    def put(self, table: MutableMapping[str, Any], key: str, value: Any) -> None:
        self._plan(table, key, value)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Put `wrapper` around a module's function or a class's method, of any kind."""
        member = inspect.getattr_static(owner, name)
        kind = type(member) if isinstance(member, classmethod | staticmethod) else None
        original = member.__func__ if kind else member
        call = self._around(original, wrapper)

        @functools.wraps(original, updated=() if inspect.isclass(original) else ("__dict__",))
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        self._plan(owner, name, kind(wrapped) if kind else wrapped, is_wrapper=not kind)

    def wrap_in_place(self, function: FunctionType, wrapper: Wrapper) -> None:
        """Like `wrap`, for a function that others already hold: the object itself changes.

        This reaches `from module import function`, and validators compiled into pydantic schemas.
        """
        original = FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        original.__defaults__ = function.__defaults__
        original.__kwdefaults__ = function.__kwdefaults__
        functools.update_wrapper(original, function)
        del vars(original)["__wrapped__"]
        self._plan(function, "__wrapped__", original)
        self._plan(function, "__kwdefaults__", {"_callee": self._around(original, wrapper)})
        self._plan(function, "__code__", _forward.__code__)

    def commit(self) -> None:
        """Write every edit, or none."""
        try:
            for edit in self.planned:
                _write(edit.owner, edit.name, edit.after)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """Restore what we wrote. What someone has since written over it is theirs, and stays."""
        for edit in reversed(self.planned):
            if edit.in_place():
                _write(edit.owner, edit.name, edit.before)

    def _around(self, original: Original, wrapper: Wrapper) -> Original:
        if self._part:
            return guard.wrap(self._part, wrapper, original)
        return functools.partial(wrapper, original)

    def _plan(self, owner: Any, name: str, value: Any, is_wrapper: bool = False) -> None:
        self.planned.append(Edit(owner, name, _read(owner, name), value, is_wrapper))


def _forward(*args: Any, _callee: Callable[..., Any], **kwargs: Any) -> Any:
    # This body runs with another module's globals, so it may use none.
    return _callee(*args, **kwargs)


def _encloses(outer: Any, inner: Any, depth: int) -> bool:
    if outer is inner or not (depth and isinstance(outer, FunctionType)):
        return outer is inner
    held = *inspect.getclosurevars(outer).nonlocals.values(), getattr(outer, "__wrapped__", None)
    return any(_encloses(value, inner, depth - 1) for value in held)


def _read(owner: Any, name: str) -> Any:
    """What the owner itself holds: an inherited attribute counts as absent."""
    if isinstance(owner, MutableMapping):
        return owner.get(name, _ABSENT)
    if inspect.isdatadescriptor(inspect.getattr_static(type(owner), name, None)):
        return getattr(owner, name)  # __code__, __bases__ and the like
    return vars(owner).get(name, _ABSENT)


def _write(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, MutableMapping):
        if value is _ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
