"""Secrets stay out of what is printed, and the printed command still means the same."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_accel.cli.main import main
from vllm_accel.tools import redaction


def through_a_shell(line, **env):
    script = f'show() {{ printf "%s\\0" "$@"; }}; {line}'
    return subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True)


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--api-key", "s3cret", "s3cret2", "--port", "1"], {"API_KEY": "", "API_KEY_2": "2"}),
        (["--api_key=s3cret"], {"API_KEY": ""}),
        (["--api-k", "s3cret"], {"API_K": ""}),
        (["--hf-token", "s3cret"], {"HF_TOKEN": ""}),
        (
            ["--extra", '{"a": "it\'s", "s3_secret_access_key": "s3cret"}'],
            {"S3_SECRET_ACCESS_KEY": ""},
        ),
        (["--extra.password", "s3cret"], {"PASSWORD": ""}),
        (["--otlp-traces-endpoint", "http://s3cret:x@host/a"], {"URL_USER": ":x"}),
    ],
)
def test_a_secret_is_read_from_a_variable_that_has_to_be_set(words, env):
    line = redaction.for_a_shell({}, ["show", *words])
    assert "s3cret" not in line
    ended = through_a_shell(line, **{name: f"s3cret{rest}" for name, rest in env.items()})
    assert ended.stdout.decode().split("\0")[:-1] == words
    assert through_a_shell(line).returncode != 0


def test_what_only_looks_like_one_stays():
    words = ["--max-num-batched-tokens", "8", "--hf-token", "--hf-overrides", '{"mask_token": "a"}']
    assert "$" not in redaction.for_a_shell({"VLLM_PER_TOKEN_SCALE": "1"}, words)


@given(st.lists(st.text(st.sampled_from("a '\"$`\\\n;*é"), max_size=5), min_size=1, max_size=3))
def test_any_other_word_stays_text(words):
    printed = through_a_shell(redaction.for_a_shell({}, ["show", *words])).stdout
    assert printed.decode().split("\0")[:-1] == words


def test_others_text_loses_the_secrets_of_the_flags_and_the_environment(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_exported")
    redaction.remember(["MY_PASSWORD=pasted-one", "--api-key", "flagged-one"])
    text = "hf_exported 'pasted-one' flagged-one, at https://me:pw@host"
    assert redaction.hidden(text) == "*** '***' ***, at https://***@host"


def test_wrong_usage_repeats_no_secret(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--hf-token", "abc"])
    assert "abc" not in capsys.readouterr().err
