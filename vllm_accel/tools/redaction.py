"""Finds the secrets in a command line, and keeps them out of what we print and store."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

HIDDEN = "***"
SHORTEST = 4
"""A shorter value cannot be told from the words of a message."""

# Not any key or token: a model's config has many, such as mask_token.
_OPTION = re.compile(
    r"(api|access|secret|private)_?key(_id)?$|(^|_)(hf|auth|access|session|bearer)_?token$|^token$"
    r"|secret|passw(or)?d|credentials?$|authorization$|^(api_ke?|hf_t(o|ok|oke)?)$",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"(^|_)(KEY(_ID)?|TOKEN|SECRET|PASSW(OR)?D|CREDENTIALS?|HEADERS)$")
_JSON_MEMBER = re.compile(r'"([\w-]+)"\s*:\s*"((?:[^"\\]|\\.)+)"')
_URL_USER = re.compile(r"://([^/\s]+)@")

_Span = tuple[int, int, str]
"""Where a secret is in a word, and the variable that may stand for it."""
_seen: set[str] = set()


def is_secret(variable: str, value: str) -> bool:
    return bool(_VARIABLE.search(variable) or _URL_USER.search(value))


def remember(words: Sequence[str]) -> None:
    """From now on `hidden` knows the secrets among these words."""
    for word, spans in zip(words, _spans(words), strict=True):
        _seen.update(word[start:end] for start, end, _ in spans)
        name, _, value = word.partition("=")
        if _VARIABLE.search(name):
            _seen.add(value)


def hidden(text: str) -> str:
    """For others' text, such as an error or a log, which may repeat what it was given."""
    exported = {value for name, value in os.environ.items() if _VARIABLE.search(name)}
    for value in sorted(_seen | exported, key=len, reverse=True):
        if len(value) >= SHORTEST:
            text = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", HIDDEN, text)
    return _URL_USER.sub(f"://{HIDDEN}@", text)


def for_a_shell(variables: Mapping[str, str], words: Sequence[str]) -> str:
    """Each secret is read from a variable, and the shell stops if that is unset.

    Leaving the flag out would start a server that is open to all.
    """
    names: dict[tuple[str, str], str] = {}

    def quoted(word: str, spans: list[_Span]) -> str:
        parts, done = [], 0
        for start, end, name in spans:
            others = sum(each == name for each, _ in names)
            own = names.setdefault((name, word[start:end]), name + f"_{others + 1}" * bool(others))
            parts += [word[done:start] and shlex.quote(word[done:start]), f'"${{{own}:?}}"']
            done = end
        return "".join(parts) + (shlex.quote(word[done:]) if word[done:] or not parts else "")

    assignments = (
        f"{name}={quoted(value, [(0, len(value), name)] if is_secret(name, value) else [])}"
        for name, value in variables.items()
    )
    return " ".join([*assignments, *map(quoted, words, _spans(words))])


def _spans(words: Sequence[str]) -> Iterator[list[_Span]]:
    taking: str | None = None
    for word in words:
        flag, equals, _ = word.partition("=")
        if word.startswith("-"):
            taking = _variable_for(flag.lstrip("-").rpartition(".")[2])
            if taking and equals:
                yield [(len(flag) + 1, len(word), taking)]
                continue
        elif taking:  # --api-key takes any number.
            yield [(0, len(word), taking)]
            continue
        members = ((m, _variable_for(m[1])) for m in _JSON_MEMBER.finditer(word))
        found = [(*member.span(2), name) for member, name in members if name]
        users = (each.span(1) for each in _URL_USER.finditer(word))
        found += [(*u, "URL_USER") for u in users if not any(a <= u[0] < b for a, b, _ in found)]
        yield sorted(found)


def _variable_for(option: str) -> str | None:
    name = re.sub(r"\W", "_", option, flags=re.ASCII)
    return name.upper().lstrip("0123456789") if _OPTION.search(name) else None
