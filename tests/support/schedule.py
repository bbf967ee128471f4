"""Which tests run on which release line, in CI and in `./dev full`.

`./dev full` runs every test on 0.35 and later, and those marked `every_line` on the older lines.

CI has 30 minutes on two cores. It leaves out `survey`, and runs each other test on its home line:
the newest, or for Ascend's tests the newest that has vllm-ascend. It also runs `every_line` tests
on the lines before 0.35. `IN_CI` holds the exceptions.
"""

import re

from vllm_accel.releases import LINES, PINNED_SETS

HOME = "home"
ASCEND_LINE = next(pinned.line for pinned in PINNED_SETS if pinned.vendor == "ascend")
OLD_LINES = ("0.23", "0.18")
ONLY_HOME, ONLY_IN_FULL, EVERYWHERE = (HOME,), (), tuple(LINES)

# The start of a test's id, in which * stands for any text: the lines on which CI runs it. The last
# match counts. A test that guards against wrong output stays on each line that has its own cause.
IN_CI = {
    # Each line has its own records, fingerprints, patches or sampler.
    "package/test_pinned_sets.py": EVERYWHERE,
    "support_matrix/test_stored.py": EVERYWHERE,
    "tools/check/test_recorded.py": EVERYWHERE,
    "tools/test_doctor.py": ONLY_HOME,
    "tools/test_doctor.py::test_each_patch": EVERYWHERE,
    "runtime/test_sampling_parameters.py": EVERYWHERE,
    # The host's tuned path replaces kernels of vLLM's, which differ between the lines that have it.
    "platforms/host/test_fast_paths.py": (HOME, "0.35"),
    # 0.18 stands for both old lines: their parser, hub client and Triton are alike.
    "checkpoint/test_remote.py": (HOME, "0.18"),
    "kernels/": (HOME, "0.18"),
    "tools/check/test_check.py": (HOME, "0.18"),
    "tools/check/test_what_operators_have.py": (HOME, "0.18"),
    "tools/test_serve_command.py": (HOME, "0.18"),
    # 0.23 stands for both: it has both model runners, and more methods.
    "methods/test_planned.py": (HOME, "0.23"),
    "platforms/host/test_async_scheduling.py": (HOME, "0.23"),
    "platforms/test_graph_sizes.py": (HOME, "0.23"),
    "runtime/lookup/test_failures.py": (HOME, "0.23"),
    # Each chip costs a process. The old lines keep those that have rules of their own.
    "platforms/test_ascend.py::test_generated": ONLY_HOME,
    "platforms/test_ascend.py::test_ours_is_the_active_platform": ONLY_HOME,
    "tools/check/test_ascend_refusals.py": ONLY_HOME,
    "tools/check/test_ascend_tutorials.py": ONLY_HOME,
    "platforms/test_rocm.py::test_generated": ONLY_HOME,
    "platforms/test_rocm.py::*[gfx90a": ONLY_HOME,
    "platforms/test_rocm.py::*[gfx1": ONLY_HOME,
    # The old lines keep a target for each of their patches and model runners.
    "proof/test_models.py": ONLY_HOME,
    "proof/test_models.py::*[minimax-m2": (HOME, "0.18"),
    "proof/test_models.py::*[hunyuan-dense": (HOME, "0.18"),
    "proof/test_models.py::*[kimi-k25+mla-v3": (HOME, *OLD_LINES),
    "proof/test_models.py::*[llama": ("0.23",),
    "proof/test_parallel.py": (HOME, "0.23"),
    # The same code of ours on every line.
    "kernels/test_verify_compiles.py": ONLY_HOME,
    "runtime/capture/test_capture.py::test_a_call_that_was_cut_short": ONLY_HOME,
    "runtime/capture/test_capture.py::test_a_shrunk_target": ONLY_HOME,
    "runtime/capture/test_capture.py::test_capture_survives_compilation": ONLY_HOME,
    "runtime/capture/test_hooked_targets.py::test_extract_hidden_states": ONLY_HOME,
    "support_matrix/test_sample.py::test_a_refused_target": ONLY_HOME,
    "support_matrix/test_sample.py::test_a_wrapper": ONLY_HOME,
    "tools/calibrate/": ONLY_HOME,
    "tools/check/test_hubs.py": ONLY_HOME,
    "tools/check/test_large_deployments.py": ONLY_HOME,
    "tools/check/test_same_as_start_up.py": ONLY_HOME,
    "tools/test_data_parallel.py": ONLY_HOME,
    "tools/test_data_parallel.py::*[experts": (HOME, "0.23"),
    "tools/tune/": ONLY_HOME,
    # About half a minute or more each, and none is about a server's output.
    "kernels/test_verify_benchmarks.py": ONLY_IN_FULL,
    "kernels/test_verify_compiles.py::test_every_tile_fits": ONLY_IN_FULL,
    "package/test_rollout.py::test_the_image_builds": ONLY_IN_FULL,
    "tools/calibrate/test_calibrate.py::test_smollm2s_draft": ONLY_IN_FULL,
    "tools/test_doctor.py::test_a_parser_or_a_worker*host": ONLY_IN_FULL,
}

# A worker takes a whole file, so a long one that came last would leave the other worker idle.
LONGEST = (
    "runtime/test_sampling_parameters.py",
    "package/test_install.py",
    "platforms/host/test_server.py",
    "runtime/watch/test_served.py",
    "runtime/length/test_on_the_cards.py",
    "platforms/",
    "plan/",
    "tools/",
)


def matches(pattern, test_id):
    return re.match(re.escape(f"tests/{pattern}").replace(r"\*", ".*"), test_id) is not None


def names_ascend(test_id):
    return re.search(r"ascend(?!ing)", test_id, re.IGNORECASE) is not None


def lines_in_ci(test_id, markers):
    """Return the lines on which CI runs the test, if it fits them."""
    listed = [lines for pattern, lines in IN_CI.items() if matches(pattern, test_id)]
    lines = listed[-1] if listed else (HOME, *OLD_LINES)
    home = ASCEND_LINE if "ascend" in markers else LINES[0]
    return set() if "survey" in markers else {home if line == HOME else line for line in lines}


def file_rank(test_id):
    """Return the place of a slow test's file in the queue."""
    places = (place for place, pattern in enumerate(LONGEST) if matches(pattern, test_id))
    return next(places, len(LONGEST))
