"""The one parser of all commands, on vLLM's own."""

import pytest

from tests.support.isolated import isolated
from vllm_accel.compat import serve_parser
from vllm_accel.tools import redaction, serve_command
from vllm_accel.tools.serve_command import UsageError

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
MODEL = "org/Model-7B"
FORMS = {
    f"{MODEL} --tensor-parallel-size 2": "--tensor-parallel-size 2",
    f"--tensor-parallel-size 2 {MODEL}": "--tensor-parallel-size 2",
    f"--allow-credentials {MODEL} --port 8000": "--allow-credentials --port 8000",
    f"--tokenizer {MODEL} {MODEL} -tp 2": f"--tokenizer {MODEL} -tp 2",
    f"-tp 2 --model={MODEL}": "-tp 2",
    f"A=1 vllm serve --model {MODEL} --enforce-eager": "--enforce-eager",
    "--config model.yaml": "--config model.yaml",
}
# No name tells that these are secrets, and some stand where a harmless value belongs.
MISTAKES = {
    "m --port s3cret": "--port needs a valid value",
    "m --dtype s3cret": "--dtype takes one of: auto",
    "m --enforce-eager=s3cret": "--enforce-eager takes no value",
    "m --no-such=s3cret s3cret": "does not understand --no-such.",
    "m --max=s3cret": "does not understand --max.",
    "m s3cret": "a word that belongs to no flag",
    "m --api-key": "--api-key needs a valid value",
    "m --additional-config.a": "--additional-config.a needs a value",
    'm --additional-config {"model":"s3cret",}': "--additional-config is not valid: Expecting",
    'm --kv-transfer-config {"kv_port":"s3cret"}': "kv_port: Input should be a valid integer",
    'm --kv-transfer-config {"kv_role":"s3cret': "Invalid JSON",
    'm --speculative-config "s3cret"': "--speculative-config takes a JSON object",
    "m --config alias.yaml": "alias.yaml is not valid YAML at line 1, column 10",
    "m --config tag.yaml": "not valid YAML",
    "m --config number.yaml": "must hold lines",
    "m --config value.yaml": "--port needs a valid value",
    "m --config s3cret": "takes a .yaml",
}
FILES = {
    "model.yaml": f"model: {MODEL}",
    "alias.yaml": "api-key: *s3cret",
    "tag.yaml": "api-key: !s3cret",
    "number.yaml": "api-key: !!int s3cret",
    "value.yaml": "port: s3cret",
}


def cases(folder):
    import os

    def outcome(line):
        try:
            command = serve_command.read(line.split())
            serve_command.parse(command.target, command.flags)
        except UsageError as error:
            return str(error)
        return command

    os.chdir(folder)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    outcomes = {line: outcome(line) for line in (*FORMS, *MISTAKES)}
    [serve] = serve_parser.build(None)._subparsers._group_actions[0].choices.values()
    withheld = [
        (action.option_strings[0], value)
        for action in serve._actions
        for value in action.choices or [action.default] * isinstance(action.default, int | float)
        if "${" in redaction.for_a_shell({}, [action.option_strings[0], str(value)])
    ]
    return outcomes | {"message": redaction.hidden(f"{MODEL} is gated"), "withheld": withheld}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return isolated(cases, tmp_path_factory.mktemp("parser"))


@pytest.mark.parametrize("line", FORMS)
def test_the_model_is_found_wherever_it_stands(outcomes, line):
    assert (outcomes[line].target, " ".join(outcomes[line].flags)) == (MODEL, FORMS[line])


def test_the_model_after_a_switch_is_not_taken_for_a_secret(outcomes):
    assert outcomes["message"] == f"{MODEL} is gated"


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named_without_its_text(outcomes, line):
    assert MISTAKES[line] in outcomes[line]
    assert "s3cret" not in outcomes[line]
    assert "***" not in outcomes[line]


def test_the_choices_and_usual_numbers_of_vllms_flags_are_known_to_be_harmless(outcomes):
    assert outcomes["withheld"] == []
