"""No code of ours decides anything from an exception's message. Showing one is fine."""

import ast

import pytest

from tests.support.generated import ROOT

TEXT_ATTRIBUTES = {"args", "msg", "message", "strerror", "errors", "__str__", "__repr__"}
TEXT_FUNCTIONS = {"str", "repr", "format", "format_exception", "format_exception_only"}
SEARCHES = {"startswith", "endswith", "find", "index", "count", "search", "match", "fullmatch"}


def decisions_on_messages(source):
    """The lines where an exception's text, or a name assigned from it, is tested or searched."""
    found = set()
    for scope in ast.walk(ast.parse(source)):
        if not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef | ast.ExceptHandler):
            continue
        errors, texts = exception_names(scope), set()
        for node in sorted(ast.walk(scope), key=lambda node: getattr(node, "lineno", 0)):
            if isinstance(node, ast.Assign) and holds_text(node.value, errors, texts):
                texts |= {target.id for target in node.targets if isinstance(target, ast.Name)}
            if (decider := deciding_part(node)) and holds_text(decider, errors, texts):
                found.add(node.lineno)
    return sorted(found)


def exception_names(scope):
    names = set()
    for node in ast.walk(scope):
        if isinstance(node, ast.ExceptHandler):
            names.add(node.name)
        elif isinstance(node, ast.arg) and node.annotation:
            kind = ast.unparse(node.annotation)
            names |= {node.arg} if "Error" in kind or "Exception" in kind else set()
    return names


def deciding_part(node):
    if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert):
        return node.test
    if isinstance(node, ast.Match):
        return node.subject
    if isinstance(node, ast.Compare) or called(node) in SEARCHES:
        return node
    return None


def called(node):
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2]


def holds_text(expression, errors, texts):
    def named(node, names):
        return isinstance(node, ast.Name) and node.id in names

    return any(
        named(node, texts)
        or called(node) == "format_exc"
        or (called(node) in TEXT_FUNCTIONS and any(named(each, errors) for each in node.args))
        or (isinstance(node, ast.FormattedValue) and named(node.value, errors))
        or (getattr(node, "attr", None) in TEXT_ATTRIBUTES and named(node.value, errors))
        for node in ast.walk(expression)
    )


def offenders(root):
    """By path, since many files share a name."""
    files = [*(root / "vllm_accel").rglob("*.py"), *(root / "patches").rglob("*.py")]
    found = {str(file.relative_to(root)): decisions_on_messages(file.read_text()) for file in files}
    return {path: lines for path, lines in found.items() if lines}, len(found)


def test_our_code_never_decides_on_a_message():
    found, files = offenders(ROOT)
    assert files > 20
    assert not found


@pytest.mark.parametrize("guilty", ["vllm_accel/a", "vllm_accel/b", "patches"])
def test_a_file_is_reported_whatever_others_share_its_name(tmp_path, guilty):
    for folder in ("vllm_accel/a", "vllm_accel/b", "patches"):
        (tmp_path / folder).mkdir(parents=True)
        handler = "ok = 'x' in str(e)" if folder == guilty else "raise"
        source = f"try: f()\nexcept Exception as e:\n {handler}"
        (tmp_path / folder / "platform.py").write_text(source)
    assert offenders(tmp_path) == ({f"{guilty}/platform.py": [3]}, 3)


@pytest.mark.parametrize(
    ("handler", "caught"),
    [
        ("if 'only supported' in str(e): pass", True),
        ("text = str(e).lower(); short = text[:9]; ok = short == 'x'", True),
        ("ok = e.args[0].startswith('x')", True),
        ("ok = re.search('x', f'{e}')", True),
        ("ok = 'x' in traceback.format_exc()", True),
        ("log(f'failed: {e}'); raise Other(str(e))", False),
        ("if isinstance(e, KeyError) or e.errno == 2: pass", False),
    ],
)
def test_the_check_tells_deciding_from_showing(handler, caught):
    assert bool(decisions_on_messages(f"try: f()\nexcept Exception as e:\n {handler}")) == caught
