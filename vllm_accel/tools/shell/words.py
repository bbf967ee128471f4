"""Scans a script's words, and fills in their quotes, variables and arithmetic."""

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vllm_accel.tools.shell import UsageError

# Marks within a word's text: around what is unknown, between two fields, and in a quoted field.
UNKNOWN, _BREAK, _QUOTED = "\0", "\1", "\2"
END_OF_WORD = r"[\s;&|<>()]"
_BRACES = r"""\{[^\s{}$]*(,|\.\.)[^\s{}]*\}"""
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def unknown(what: str) -> str:
    return f"{UNKNOWN}{what}{UNKNOWN}"


OUTPUT = unknown("the output of a command")


class Scanner(ABC):
    """A place in a script, and the variables there. Each variable is an array, as in bash."""

    def __init__(self, text: str, environment: Mapping[str, str], arguments: Sequence[str]) -> None:
        self.text, self.place = text, 0
        self.variables = {name: [value] for name, value in environment.items()}
        self.variables |= {str(n): [word] for n, word in enumerate(arguments, 1)}
        self.variables |= {"@": list(arguments), "#": [str(len(arguments))]}
        self.takes_arguments = False

    @abstractmethod
    def output_of_commands(self) -> str:
        """Read the commands after a `$(`."""

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL | re.ASCII).match(self.text, self.place)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.sees(pattern):
            self.place = match.end()
        return match

    def fields(self, end: str = END_OF_WORD) -> list[str]:
        """Read one word, which may come to any number of fields."""
        text = self._tilde() + self._text(end, splits=True)
        return [field.replace(_QUOTED, "") for field in text.split(_BREAK) if field]

    def value(self, end: str = END_OF_WORD) -> str:
        """Read a word that is never split, such as the value in an assignment."""
        return (self._tilde() + self._text(end)).replace(_QUOTED, "").replace(_BREAK, " ")

    def arithmetic(self, end: str) -> str:
        """Compute the expression up to `end`, if it has only sums, products and a comparison."""
        expression = self.value(end)
        self.take(end)
        if UNKNOWN in expression:
            return expression
        try:
            return str(self._number(ast.parse(expression.strip(), mode="eval").body))
        except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
            return unknown("arithmetic that is more than sums and products of numbers")

    def _number(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int(self.variables[name][0])
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                # bash rounds a negative quotient otherwise than Python.
                if min(operands := (self._number(left), self._number(right))) >= 0:
                    return int(_OPERATORS[type(operation)](*operands))
        raise ValueError

    def _tilde(self) -> str:
        return str(Path.home()) if self.take(rf"~(?=/|{END_OF_WORD})") else ""

    def _text(self, end: str, quoted: bool = False, splits: bool = False) -> str:
        text = ""
        while not self.sees(end):
            if escaped := self.take(r'\\([\n$`"\\])' if quoted else r"\\(.)"):
                text += escaped[1].strip("\n")
            elif not quoted and (literal := self.take("'([^']*)'")):
                text += _QUOTED + literal[1]
            elif array := self.take(r'"\$(?:@|\{@\}|\{(\w+)\[@\]\})"'):
                text += _BREAK.join(_QUOTED + item for item in self._array(array[1] or "@"))
            elif self.take('"'):
                text += _QUOTED + self._text('"', quoted=True)
                self.take('"')
            elif name := self.take(r"\$\{(\w+|[#@*])"):
                text += self._in_braces(name[1], quoted, splits)
            elif (value := self._expansion(quoted)) is not None:
                text += _split(value, splits)
            elif splits and self.take(_BRACES):
                text += unknown("braces without quotes, which a shell expands")
            elif character := self.take("." if quoted else "[^']"):
                text += _split(character[0], splits)
            else:
                raise UsageError(
                    "The command has a quotation mark or bracket that is never closed."
                )
        return text

    def _expansion(self, quoted: bool) -> str | None:
        if self.take(r"\$\(\("):
            return self.arithmetic(r"\)\)")
        if self.take(r"\$\("):
            return self.output_of_commands()
        if self.take("`[^`]*`"):
            return OUTPUT
        if name := self.take(r"\$([A-Za-z_]\w*|[\d#@*?!$])"):
            value = self._element(name[1])
            return _not_set(name[1]) if value is None else value
        if self.take(r"\$\{[^}]*\}" if quoted else r"\$(\{[^}]*\}|'(\\.|[^'\\])*')"):
            return unknown("a rare kind of expansion")
        return None

    def _in_braces(self, name: str, quoted: bool, splits: bool) -> str:
        if self.take(r"\[[@*]\]"):
            value: str | None = " ".join(self._array(name))
        else:
            value = self._element(name, self.arithmetic(r"\]") if self.take(r"\[") else "0")
        kind = match[0] if (match := self.take(r":?[-+?]")) else ""
        other = self._text(r"\}", quoted, splits)
        self.take(r"\}")
        if other and not kind:
            return unknown(f"a rare kind of expansion of ${name}")
        if value is None or (kind.startswith(":") and not value):
            return {"-": other, "+": ""}.get(kind[-1:], _not_set(name))
        return other if kind.endswith("+") and UNKNOWN not in value else _split(value, splits)

    def _array(self, name: str) -> list[str]:
        self.takes_arguments |= name in "@#" or (name.isdigit() and name != "0")
        return self.variables.get(name, [])

    def _element(self, name: str, index: str = "0") -> str | None:
        if name in "@*":
            return " ".join(self._array("@"))
        items = self._array(name)
        if not index.isdigit():
            return unknown(f"an item of ${name}")
        return items[int(index)] if int(index) < len(items) else None


def _split(text: str, splits: bool) -> str:
    return re.sub(r"[ \t\n]", _BREAK, text) if splits else text


def _not_set(name: str) -> str:
    """A shell would take it as empty, but the server's machine may well have it."""
    return unknown(f"${name}, which is not set")
