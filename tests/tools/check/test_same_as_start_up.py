"""`check` for an absent card, against real start-up on that card's simulated platform."""

import json
import logging
from dataclasses import dataclass

import pytest

from tests.simulated import cases
from tests.simulated.machine import once
from tests.support.generated import assert_generated_section
from tests.support.isolated import isolated
from tests.support.line import LINE, by_line
from tests.tools.check import configurations, record
from tests.tools.check.configurations import EXPERT_BALANCE, PACKED, Configuration
from tests.tools.check.running import check

pytestmark = [pytest.mark.slow, pytest.mark.every_line]
COUNT = 200
# A process knows one architecture, so each line tries another.
ARCH = {
    "rocm": {"0.35": "gfx942", "0.23": "gfx950", "0.18": "gfx90a"},
    "ascend": {"0.35": "A2", "0.23": "A3", "0.18": "A2"},
}
ONLY_CHECK_KNOWS = ("sampling-suggested", "memory-short", "cache-pages-differ")
PACKED_WITH_A_FLAG = ("--kv-cache-dtype", *PACKED, "--attention-backend", "TRITON_ATTN")
AUTO = {"VLLM_ACCEL_DRAFT_LENGTH": "auto"}
BY_NAME = {
    "rocm": {
        "README": Configuration(
            "kimi-k2",
            "kimi-k2",
            ("-tp", "8", "--max-num-seqs", "256"),
            env={"VLLM_ROCM_USE_AITER": "1", **AUTO},
        ),
        "sleep": Configuration("llama", "plain", ("--enable-sleep-mode",)),
        "EPLB": Configuration("mla", "plain", EXPERT_BALANCE),
        **({"packed": Configuration("llama", "plain", PACKED_WITH_A_FLAG)} if PACKED else {}),
    },
    "ascend": {
        "auto": Configuration("llama", "plain", env=AUTO),
        "mxfp4": Configuration("mxfp4", "plain"),
        "nvfp4": Configuration("nvfp4", "plain"),
        "RoPE": Configuration("mla", "mla, own RoPE"),
    },
}


@dataclass
class Started:
    plan: dict | None = None
    """In the keys of `check --json`."""
    built: dict | None = None
    """By role, the backend that vLLM's selector gave a real layer."""
    log: list | None = None
    error: str | None = None
    ours: bool = False


def start_up(vendor, root, all_configurations):
    from vllm import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from vllm_accel.causes import one_line
    from vllm_accel.compat.configs import Setup
    from vllm_accel.findings import Refused
    from vllm_accel.plan.apply import plan_of
    from vllm_accel.platforms.catalog import current_card, find
    from vllm_accel.tools import serve_command
    from vllm_accel.tools.check.report import Report

    def start(each, log):
        target, _, flags = each.arguments(root)
        arguments = AsyncEngineArgs.from_cli_args(serve_command.parse(target, flags))
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        sinks = dict.fromkeys(("has_sink", "has_sliding_window"), each.target == "sinks")
        layers = {"target": sinks, "draft": {}}
        roles = layers if Setup.from_config(config).speculation.draft else ["target"]
        classes = {role: cases.backend_of(config, role, **layers[role]) for role in roles}
        names = {path: name for name, path in current_card().backends.paths().items()}
        built = {role: names[f"{c.__module__}.{c.__name__}"] for role, c in classes.items()}
        return Started(Report(plan_of(config), None, "").as_json(), built, log)

    def attempt(each):
        with cases.as_a_new_process(each.env), cases.recording(log := []):
            try:
                return start(each, log)
            except Exception as error:
                inner = (
                    error.errors()[0].get("ctx", {}).get("error")
                    if hasattr(error, "errors")
                    else error
                )
                if isinstance(inner, Refused):
                    return Started(error=str(inner), ours=True)
                return Started(error=one_line(error))

    if vendor == "ascend":  # It sets the level of some 600 loggers for each config, slowly.
        logging.Logger.setLevel = lambda *_: None
    else:  # The default batch size goes by this, which the old lines ask of torch.
        memory = find(current_card().device.arch).memory_gib << 30
        type(current_platform).get_device_total_memory = lambda *_: memory
    cases.inspect_models_in_process()
    return [attempt(each) for each in all_configurations], current_card().device.name


def check_each(arch, root, all_configurations):
    def run(each):
        target, draft, flags = each.arguments(root)
        return check(target, draft, "--device", arch, *flags, env=each.env)

    return [run(each) for each in all_configurations]


def differences(started, checked, device):
    """`device` is the card's name on the card, which knows only its architecture."""

    def plain(value):
        return json.dumps(value, sort_keys=True).replace(device, checked.device)

    findings = [each for each in checked.findings if each["id"] not in ONLY_CHECK_KNOWS]
    problems = [each["message"] for each in findings if each["severity"] == "refusal"]
    if started.ours:
        yield from (
            f"check lacks: {line}"
            for line in started.error.splitlines()
            if plain(line) not in map(plain, problems)
        )
    elif started.error:
        yield from [] if problems else [f"check passes what upstream refuses: {started.error}"]
    else:
        said = vars(checked) | {"findings": findings}
        for key in ("dialect", "aux_layers", "backends", "patches", "findings", "draft_lengths"):
            if plain(started.plan[key]) != plain(said[key]):
                yield f"{key}: start-up has {started.plan[key]}, and check {said[key]}"
        yield from (f"start-up goes on past: {each}" for each in problems)
        for role, backend in checked.backends.items():
            if started.built[role] != backend["name"] and "packed cache" not in backend["reason"]:
                yield f"the {role} is built with {started.built[role]}, not {backend['name']}"


@once
def compared(vendor, root, arch=None):
    """For each configuration, by name or number: itself, start-up, check, and their differences."""
    arch = arch or by_line(ARCH[vendor])
    named = BY_NAME[vendor] | dict(enumerate(configurations.seeded(vendor, COUNT)))
    each = list(named.values())
    started, device = record.on_the_simulated_platform(vendor, arch, start_up, root, each)
    checked = isolated(check_each, arch, root, each)
    rows = zip(named, each, started, checked, strict=True)
    return {name: (one, s, c, list(differences(s, c, device))) for name, one, s, c in rows}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    configurations.write_checkpoints(folder := tmp_path_factory.mktemp("checkpoints"))
    return folder


@pytest.mark.parametrize("vendor", ARCH)
def test_the_plan_and_the_findings_are_the_same(vendor, root):
    found = compared(vendor, root).values()
    assert [(each, differing) for each, _, _, differing in found if differing] == []
    assert sum(started.error is None for _, started, _, _ in found) > COUNT / 4
    assert sum(started.ours for _, started, _, _ in found) > COUNT / 8


@pytest.mark.parametrize(
    ("vendor", "name", "ids"),
    [
        ("rocm", "sleep", []),
        ("rocm", "EPLB", []),
        *([("rocm", "packed", [])] if LINE >= "0.35" else []),
        ("ascend", "mxfp4", ["quantization-unsupported"]),
        ("ascend", "nvfp4", ["quantization-unsupported"]),
        ("ascend", "RoPE", [*["ascend-mla-draft"] * (LINE == "0.18"), "ascend-shared-rope"]),
    ],
)
def test_it_knows_what_the_cards_platform_would_say(vendor, name, ids, root):
    _, _, checked, _ = compared(vendor, root)[name]
    assert [each["id"] for each in checked.findings if each["severity"] != "note"] == ids


@pytest.mark.skipif(LINE < "0.35", reason="the README shows the default line")
def test_generated_plan_in_the_readme(root):
    [logged] = compared("rocm", root)["README"][1].log
    assert_generated_section("README.md", "plan", f"```\n{logged.removeprefix('INFO: ')}\n```\n")
