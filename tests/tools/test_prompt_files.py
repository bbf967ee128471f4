import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_accel.tools import prompt_files
from vllm_accel.tools.prompt_files import PromptFileError, read_prompts
from vllm_accel.tools.prompts import Prompt, Turn

TEXTS = ["Why is the sky blue?", "[b]Écris[/b] un poème, s'il te plaît."]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def share_gpt(text):
    turns = [("gpt", "...as I said."), ("human", text), ("gpt", "Well"), ("human", "Go on")]
    return {"id": "x", "conversations": [{"from": who, "value": said} for who, said in turns]}


FORMS = {
    "text": "\n\n".join(f"  {text} " for text in TEXTS),
    "strings": json.dumps(TEXTS),
    "prompt": lines({"Prompt": text} for text in TEXTS),
    "mt-bench": lines({"question_id": 1, "turns": [text, "Again."]} for text in TEXTS),
    "messages": lines({"messages": [{"role": "User", "content": text}]} for text in TEXTS),
    "bare messages": lines([{"role": "user", "content": text}] for text in TEXTS),
    "batch": lines(
        {"body": {"messages": [{"role": "user", "content": [{"image_url": ""}, {"text": text}]}]}}
        for text in TEXTS
    ),
    "alpaca": json.dumps([{"instruction": text, "input": ""} for text in TEXTS]),
    "sharegpt": json.dumps([{"conversations": []}, *map(share_gpt, TEXTS)], indent=2),
    "empty rows": "\n \n".join(["", *(json.dumps({"text": text}) for text in TEXTS), "", ""]),
    "typed": "[\n" + "".join(f'  "{text}",\n' for text in TEXTS) + "]\n",
    "jq": "\n".join(json.dumps(share_gpt(text), indent=2) for text in TEXTS),
    "pandas": json.dumps([{"instruction": text, "input": float("nan")} for text in TEXTS]),
    "pandas lines": lines({"instruction": text, "input": float("nan")} for text in TEXTS),
    "sharegpt lines": lines(map(share_gpt, TEXTS)),
    "null rows": lines([None, {"prompt": TEXTS[0]}, {"prompt": None, "id": 2}, {}, TEXTS[1]]),
    "null items": json.dumps([None, TEXTS[0], None, {"text": TEXTS[1]}]),
    "table": f'id,Prompt\n1,{TEXTS[0]}\n,\n\n2,"{TEXTS[1]}"\n',
}
ARRAYS = ("strings", "alpaca", "sharegpt", "typed", "jq", "pandas", "null items", "prompt")
SUFFIXES = {"text": "", "table": ".csv"} | dict.fromkeys(ARRAYS, ".JSON")
BY_SUFFIX = {
    "semicolons.CSV": f"sep=;\n;\nid; Question\n1;{TEXTS[0]}\n2;\n3;{TEXTS[1]}\n",
    "one column.csv": f'prompt\n"{TEXTS[0]}"\n{TEXTS[1]}\n',
    "tabs.tsv": f"text\tid\n{TEXTS[0]}\t1\n{TEXTS[1]}\t2\n",
    "list.yaml": f"# mine\n- {TEXTS[0]}\n-\n- null\n- >\n  {TEXTS[1]}\n",
    "named.yml": f'prompts:\n  - prompt: {TEXTS[0]}\n  - prompt: null\n  - text: "{TEXTS[1]}"\n',
    "documents.yaml": f'prompt: {TEXTS[0]}\n---\nprompt: "{TEXTS[1]}"\n',
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_every_form_gives_the_same_prompts(tmp_path, form, encoding, newline):
    file = tmp_path / f"prompts{SUFFIXES.get(form, '.jsonl')}"
    file.write_text(FORMS[form], encoding=encoding, newline=newline)
    assert [each.messages for each in read_prompts(file)] == [Prompt(t).messages for t in TEXTS]
    assert [each.text for each in read_prompts(file, limit=1)] == TEXTS[:1]


@pytest.mark.parametrize("name", BY_SUFFIX)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_tables_and_yaml_give_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(BY_SUFFIX[name], encoding=encoding, newline=newline)
    assert read_prompts(tmp_path / name) == [Prompt(text) for text in TEXTS]


def test_a_cell_may_hold_lines_quotes_and_a_conversation(tmp_path):
    (tmp_path / "p.csv").write_text('id,prompt\n1,"Say ""hi"",\nthen stop"\n')
    (tmp_path / "p.tsv").write_text('id\tprompt\n1\t"Hi" is a word\n')
    (tmp_path / "t.csv").write_text('turns;temperature\n"[""a"", ""b""]";0,7\n')
    (tmp_path / "p.yaml").write_text("- no\n- 42\n")
    assert read_prompts(tmp_path / "p.csv") == [Prompt('Say "hi",\nthen stop')]
    assert read_prompts(tmp_path / "p.tsv") == [Prompt('"Hi" is a word')]
    assert read_prompts(tmp_path / "t.csv") == [Prompt("a", None, (Turn(None, "b"),), 0.7)]
    assert read_prompts(tmp_path / "p.yaml") == [Prompt("no"), Prompt("42")]


def test_a_whole_conversation_is_kept_with_its_temperature(tmp_path):
    records = (
        share_gpt("Hello") | {"temperature": 1},
        {"body": {"prompt": "Hi", "temperature": 0.5}},
    )
    (tmp_path / "p.jsonl").write_text(lines(records))
    assert read_prompts(tmp_path / "p.jsonl") == [
        Prompt("Hello", later=(Turn("Well", "Go on"),), temperature=1),
        Prompt("Hi", temperature=0.5),
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.csv", "Why?\nHow, and when?\n", "no heading that says which column"),
        ("p.csv", "id,prompt\n1,How, and when?\n", "line 2: more cells than headings"),
        ("p.csv", 'id,prompt\n1,"How\n', "not a valid table"),
        ("p.csv", "prompt,temperature\nWhy?,hot\n", "line 2 has a temperature"),
        ("p.csv", "prompt,id\n,\n", "has no prompts"),
        ("p.yaml", "- a\n b: [", "not valid YAML"),
        ("p.yaml", "- Note: this is a mapping", "record 1 has no text under"),
        ("p.yaml", "- *s3cret", r"not valid YAML at line 1, column 3\.$"),
        ("p.json", '["a",\n {"query": "b"}]', "line 2 has no text under"),
        ("p.json", '["a", "b"', "not valid JSON"),
        ("p.json", '["a"]\n["b"]', "name it .jsonl"),
        ("prompts", '{"prompt": "a"}', "needs a suffix that tells its format: .txt, .json"),
        ("p.jsonl", '[{"prompt": "a"}]', "needs the suffix .json"),
        ("p.md", "Why?", "needs a suffix"),
        ("p.yaml", "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_table_or_yaml_gets_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(PromptFileError, match=cause):
        read_prompts(tmp_path / name)


def test_a_system_message_is_kept(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    (tmp_path / "p.jsonl").write_text(lines([{"messages": messages}]))
    assert read_prompts(tmp_path / "p.jsonl")[0].messages == messages


@pytest.mark.parametrize(
    "first", ["Text, audio and video", "prompt", '{"prompt": "a"}', '["a"]', "[INST] Hello"]
)
def test_a_txt_file_is_lines_whatever_it_begins_with(tmp_path, first):
    (tmp_path / "p.txt").write_text(f"{first}\nWhy, and when?\n")
    assert read_prompts(tmp_path / "p.txt") == [Prompt(first), Prompt("Why, and when?")]


def test_only_the_start_of_a_large_file_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_CHARACTERS", 1000)
    (tmp_path / "p.json").write_text(json.dumps([share_gpt(f"{n}?") for n in range(100)]))
    assert [each.text for each in read_prompts(tmp_path / "p.json")] == [f"{n}?" for n in range(5)]


def test_a_large_file_that_is_nested_without_end_is_refused_cheaply(tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_CHARACTERS", 100_000)
    (tmp_path / "p.json").write_text("[" * 200_000)
    tracemalloc.start()
    try:
        with pytest.raises(PromptFileError, match="nested too deeply"):
            read_prompts(tmp_path / "p.json")
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b" \n", "has no prompts"),
        (b"caf\xe9 au lait", "Save it as UTF-8"),
        (b'```json\n["a"]\n```', "not valid JSON.*line 1"),
        (b'[\n"a"\n"b"]', "not valid JSON.*line 3"),
        (b'{\n"prompt": "a"', "not valid JSON"),
        (b"PAR1\x15\x00\x15", "is not text"),
        (b'{"prompt": "a"}\n{"prompt": "b', "not valid JSON.*line 2"),
        (b'{"prompt": "a"}\n{"query": "b"}', "line 2 has no text under any of: messages"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(PromptFileError, match=cause):
        read_prompts(tmp_path / "p.jsonl")


KEYS = st.sampled_from(["messages", "turns", "prompt", "role", "content", "body", "text", "x"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "system", "", "hi"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=10,
)


@given(st.lists(VALUES, max_size=3))
def test_any_json_gives_prompts_or_our_own_error(tmp_path_factory, records):
    file = tmp_path_factory.getbasetemp() / "any.jsonl"
    file.write_text(lines(records))
    try:
        prompts = read_prompts(file)
    except PromptFileError as error:
        assert str(file) in str(error)  # noqa: PT017
    else:
        assert all(isinstance(each.text, str) and each.text for each in prompts)
