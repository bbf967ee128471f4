"""Follows a script's statements up to the first that starts the server."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vllm_accel.tools.shell import UsageError
from vllm_accel.tools.shell.words import END_OF_WORD, OUTPUT, UNKNOWN, Scanner, unknown

Truth = bool | None
"""None where only a run could tell."""

WAY_OUT = "Or run a copy of the script that has 'vllm-accel check' in front of 'vllm serve'."
_BLANK = r"([ \t]|\\\n)*(#[^\n]*)?"
_BETWEEN_COMMANDS = r"(\s|\\\n|#[^\n]*|;(?!;)|&)*"
_END_OF_BLOCK = rf"\Z|\)|;;|(then|elif|else|fi|do|done|esac|\}})(?={END_OF_WORD})"
_NOT_FOLLOWED = {"while", "until", "function", "select", "eval", "read", "shift", "getopts"}
_NOT_FOLLOWED |= {"declare", "typeset", "readonly", "local", "let", "mapfile", "break", "continue"}
_COMPARISONS = {"-eq": "=", "-ne": "<>", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


@dataclass
class Started(Exception):
    """The command that starts the server. Reading ends there."""

    words: list[str]
    variables: dict[str, str]


class Script(Scanner):
    """Each method reads one construct, which takes effect only as far as `runs` is true."""

    def __init__(
        self,
        text: str,
        environment: Mapping[str, str],
        arguments: Sequence[str],
        serves: Callable[[list[str]], bool],
    ) -> None:
        super().__init__(text.replace("\r\n", "\n") + "\n", environment, arguments)
        self.left_out: list[str] = []
        """The commands and variables that bear on the server, and that only a run could tell."""
        self._serves, self._inherited = serves, set(environment)
        self._exported: list[str] = []
        self._exports_all = False
        self._output = ""
        self._assumed: Truth = True
        """The status of a command that is not run: success, except in a condition."""

    def server(self) -> Started:
        """Find the command. Raises UsageError."""
        try:
            self._block(True)
        except Started as started:
            return started
        except RecursionError:
            raise UsageError("The script is nested too deeply.") from None
        self._expect(r"\Z")
        raise UsageError("The script ends without running 'vllm serve'.")

    def output_of_commands(self) -> str:
        before, self._output = self._output, ""
        self._subshell(True)
        output, self._output = self._output, before
        return output.rstrip("\n")

    def _subshell(self, runs: Truth) -> Truth:
        variables, exported = dict(self.variables), list(self._exported)
        status = self._block(runs)
        self._expect(r"\)")
        self.variables, self._exported = variables, exported
        return status

    def _block(self, runs: Truth) -> Truth:
        status: Truth = True
        while self.take(_BETWEEN_COMMANDS) and not self.sees(_END_OF_BLOCK):
            status = self._pipeline(runs)
            while joint := self.take(r"(&&|\|\|)(\s|\\\n)*"):
                needed = joint[1] == "&&"
                follows = None if status is None else status == needed
                second = self._pipeline(_both(runs, follows))
                status = second if follows or (status is None and second != needed) else status
        return status

    def _pipeline(self, runs: Truth) -> Truth:
        negated = self.take(r"!\s+")
        status = self._command(runs)
        while self.take(_BLANK) and self.take(r"\|(?!\|)&?\s*"):
            status = self._command(runs)
        return _not(status) if negated else status

    def _command(self, runs: Truth) -> Truth:
        status: Truth = None
        if self.take(r"if\s"):
            self._if(runs)
        elif loop := self.take(r"for\s+(\w+)\s+in\s"):
            self._for(loop[1], runs)
        elif self.take(r"case\s+"):
            self._case(runs)
        elif self.take(r"\(\("):
            number = self.arithmetic(r"\)\)")
            status = None if UNKNOWN in number else number != "0"
        elif self.take(r"\[\[\s+"):
            status = _test(self._words_of_a_test())
        elif self.take(r"\("):
            status = self._subshell(runs)
        elif self.take(r"\{\s"):
            status = self._block(runs)
            self._expect(r"\}")
        else:
            return self._simple_command(runs)
        self._words()  # its redirections
        return status

    def _if(self, runs: Truth) -> None:
        assumed, self._assumed = self._assumed, None
        holds = self._block(runs)
        self._assumed = assumed
        self._expect("then")
        self._block(_both(runs, holds))
        if self.take("elif"):
            return self._if(_both(runs, _not(holds)))
        if self.take("else"):
            self._block(_both(runs, _not(holds)))
        return self._expect("fi")

    def _for(self, name: str, runs: Truth) -> None:
        values = self._words()
        self._expect(rf"{_BETWEEN_COMMANDS}do")
        body, runs = self.place, bool(values) and runs
        for value in values or [""]:
            self.place = body
            self._assign(name, [value], runs)
            self._block(runs)
        self._expect("done")

    def _case(self, runs: Truth) -> None:
        subject = self.value()
        self._expect(r"\s+in\s")
        while self.take(_BETWEEN_COMMANDS) and not self.take("esac"):
            patterns = self._words()
            while self.take(r"\|"):
                patterns += self._words()
            self._expect(r"\)")
            matches = any(fnmatchcase(subject, pattern) for pattern in patterns)
            chosen = None if UNKNOWN in "".join([subject, *patterns]) else matches
            self._block(_both(runs, chosen))
            self.take(";;")
            runs = _both(runs, _not(chosen))

    def _simple_command(self, runs: Truth) -> Truth:
        if self.take(r"export[ \t](?!-)"):
            return self._export(runs)
        before, assigned = dict(self.variables), list[str]()
        while self.take(_BLANK) and (name := self.take(r"([A-Za-z_]\w*)(\+?)=")):
            earlier = self.variables.get(name[1], []) if name[2] else []
            if self.take(r"\("):
                items = earlier + self._words(r"(\s|\\\n|#[^\n]*)*")
                self._expect(r"\)")
            else:
                items = ["".join(earlier[:1]) + self.value()]
            self._assign(name[1], items, runs)
            assigned.append(name[1])
        after, self.variables = self.variables, before
        if words := self._words():  # The assignments are for this command alone.
            own = {name: after.get(name, []) for name in assigned}
            return None if runs is False else self._run(words, own, runs)
        self.variables = after
        return self._assumed

    def _export(self, runs: Truth) -> Truth:
        values = {}
        while self.take(_BLANK) and (name := self.take(rf"(\w+)(=|(?={END_OF_WORD}))")):
            values[name[1]] = [self.value()] if name[2] else self.variables.get(name[1], [])
        for word in self._words():
            if quoted := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):
                values[quoted[1]] = [quoted[2]]
            elif runs is not False:  # such as export $(cat file)
                self.left_out.append("export")
        for variable, items in values.items():
            self._assign(variable, items, runs, exports=True)
        return True

    def _run(self, words: list[str], own: dict[str, list[str]], runs: Truth) -> Truth:
        program, *arguments = words
        if program in ("[", "test"):
            return _test(arguments[:-1] if program == "[" else arguments)
        if program in ("echo", "printf"):
            self._output += _printed(program, arguments) if runs else OUTPUT
            return True
        if self._serves(words):
            raise self._start(words, own, runs)
        if program in _NOT_FOLLOWED:
            raise UsageError(f"The script's '{program}' cannot be followed. Remove it. {WAY_OUT}")
        if program == "exit" and runs:
            raise UsageError("The script exits before 'vllm serve'. Give its arguments after it.")
        if program in ("source", ".", "cd"):
            self.left_out.append("cd" if program == "cd" else "source")
        for name in arguments if program == "unset" else ():
            self._assign(name, [], runs)
        if program == "set":
            self._exports_all |= any(re.fullmatch(r"-\w*a\w*", word) for word in arguments)
        self._output += OUTPUT
        return {"true": True, ":": True, "false": False}.get(program, self._assumed)

    def _start(self, words: list[str], own: dict[str, list[str]], runs: Truth) -> Started:
        if self.sees(rf"{_BETWEEN_COMMANDS}-"):
            raise UsageError(
                "A line of flags is cut off from 'vllm serve', and a shell would not pass it on. "
                "End the line before it with a backslash, with no space or comment after that."
            )
        _, *causes = " ".join(words).split(UNKNOWN)
        if causes or not runs:
            cause = causes[0] if causes else "a condition that only a run can tell"
            raise UsageError(
                f"'vllm serve' depends on {cause}. Write the value into the script, export it, or "
                f"give the script's arguments after it. {WAY_OUT}"
            )
        exported = {name: self.variables.get(name, []) for name in self._exported} | own
        values = {name: items[0] for name, items in exported.items() if items}
        self.left_out += [f"${name}" for name, value in values.items() if UNKNOWN in value]
        return Started(words, {n: value for n, value in values.items() if UNKNOWN not in value})

    def _assign(self, name: str, items: list[str], runs: Truth, exports: bool = False) -> None:
        if runs is None:
            items = [unknown(f"${name}, which is set under a condition that only a run can tell")]
        if runs is not False:
            self.variables[name] = items
            self._exported += [name] * (exports or self._exports_all or name in self._inherited)

    def _words(self, blank: str = _BLANK) -> list[str]:
        """Read up to the end of a command, and drop its redirections."""
        words: list[str] = []
        while self.take(blank):
            if self.sees(r"<[\w.-]+>"):
                raise UsageError(f"Line {self._line()} has a <PLACEHOLDER>. Fill it in.")
            if self.sees(r"\(|<<"):
                self._expect("(?!)")
            if self.take(r"(\d*[<>]|&>)[>&|]?[ \t]*"):
                self.value()
            elif self.sees(rf"{END_OF_WORD}|\Z"):
                break
            else:
                words += self.fields()
        return words

    def _words_of_a_test(self) -> list[str]:
        words = []
        while not self.take(r"\]\]"):
            words.append(self.value(r"\s"))
            self.take(r"\s+")
        # Between double brackets, a word may be a pattern.
        return [unknown("a pattern") if set(word) & set("*?[") else word for word in words]

    def _expect(self, pattern: str) -> None:
        if not self.take(pattern):
            raise UsageError(
                f"Line {self._line()} of the script cannot be followed. Simplify it. {WAY_OUT}"
            )

    def _line(self) -> int:
        return self.text.count("\n", 0, self.place) + 1


def _both(first: Truth, second: Truth) -> Truth:
    return False if False in (first, second) else first and second


def _not(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _test(words: list[str]) -> Truth:
    """Decide a test of strings or numbers. Files are those of another machine."""
    match words if UNKNOWN not in "".join(words) else []:
        case ["!", *rest]:
            return _not(_test(rest))
        case ["-n" | "-z" as kind, word]:
            return bool(word) == (kind == "-n")
        case [left, "=" | "==" | "!=" as kind, right]:
            return (left == right) == (kind != "!=")
        case [left, kind, right] if kind in _COMPARISONS and left.isdigit() and right.isdigit():
            order = "<" if int(left) < int(right) else ">" if int(left) > int(right) else "="
            return order in _COMPARISONS[kind]
    return None


def _printed(program: str, arguments: list[str]) -> str:
    """Give what `echo` or `printf` prints, which is how scripts put a path into JSON."""
    first, *rest = arguments or [""]
    if program == "echo" and not first.startswith("-"):
        return " ".join(arguments) + "\n"
    form = first.replace(r"\n", "\n")
    if form.count("%s") == form.count("%") == len(rest) and not re.search(r"^-|\\", form):
        return form % tuple(rest)
    return OUTPUT
