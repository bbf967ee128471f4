"""Walks vLLM's registry, with a forked process for each architecture."""

import dataclasses
import gc
import importlib
import json
import logging.config
import multiprocessing
import os
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from tests.support import engines
from tests.support_matrix import recipes, trial
from vllm_accel.methods.support_matrix import Record, Status

TIME_LIMIT_SECONDS = 150
COULD_NOT_RUN = "it did not run on the host"
NO_INTERFACE = "no interface"

_forking = multiprocessing.get_context("fork")


def registered():
    """Each architecture that generates text, and whether it is a multimodal wrapper."""
    from vllm.model_executor.models import registry

    backed = getattr(registry, "_TRANSFORMERS_SUPPORTED_MODELS", {})
    names = {name: "MultiModal" in entry[1] for name, entry in backed.items() if "For" in entry[1]}
    names |= dict.fromkeys(registry._TEXT_GENERATION_MODELS, False)
    names |= dict.fromkeys(registry._MULTIMODAL_MODELS, True)
    return dict(sorted(names.items(), key=lambda each: each[::-1]))


def examine(architecture, log):
    """Its Record. All that the processes print goes to the file `log`."""
    log.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        found = forked(log, _examine, architecture, folder)
        noted = folder / "facts.json"
        facts = json.loads(noted.read_text()) if noted.exists() else {}
        if "status" not in found:
            return _not_run(architecture, facts, found)
        has_weights, as_upstream = found.pop("has_weights"), found.pop("as_upstream")
        stock = "" if facts["declares"] else NO_INTERFACE
        # Where the model was left as it is, its stock code has just run.
        if facts["declares"] and not as_upstream:
            served = forked(log, _on_stock, architecture, folder, has_weights)
            stock = "" if "served" in served else "crashes"
        return Record(**found, kind=facts["kind"], stock=stock)


def _not_run(architecture, facts, found):
    wraps = registered()[architecture]
    kind = facts.get("kind", "multimodal" if wraps else "attention")
    known = found.get("unvouchable") or _why_not_run(architecture, kind)
    reason = known or (recipes.RECURRENT_LAYERS if facts.get("recurs") else COULD_NOT_RUN)
    known = known or kind == "hybrid"
    if facts.get("captures"):
        status = Status.UPSTREAM
    elif not facts or not known:
        status = Status.UNTRIED  # A card may run it, and its layers may be known from elsewhere.
    else:
        status = Status.REFUSED
    stock = NO_INTERFACE if facts.get("declares") is False else ""
    return Record(status, kind, reason, stock=stock)


def _why_not_run(architecture, kind):
    return recipes.NOT_RUN.get(architecture) or recipes.NOT_RUN_BY_KIND.get(kind)


def _examine(architecture, folder):
    trial.choose_variant(architecture)
    # Before the plugin loads, so that the class is as upstream made it.
    facts = _facts(architecture)
    (folder / "facts.json").write_text(json.dumps(facts))
    if _why_not_run(architecture, facts["kind"]):
        return {}
    try:
        return trial.examine(architecture, folder, anew=True, recurs=facts["recurs"])
    except trial.Unvouchable as error:
        traceback.print_exc()
        return {"unvouchable": str(error)}


def _facts(architecture):
    from vllm.model_executor.models import ModelRegistry, interfaces

    model_class = ModelRegistry.models[architecture].load_model_cls()
    kinds = {
        "multimodal": registered()[architecture] or interfaces.supports_multimodal(model_class),
        "recurrent": interfaces.is_attention_free(model_class),
        "hybrid": interfaces.is_hybrid(model_class),
        "attention": True,
    }
    declares = interfaces.supports_eagle3(model_class)
    # Its loop captures in the releases where its class has no interface.
    has_loop = architecture == "Qwen3NextForCausalLM"
    return {
        "kind": next(kind for kind in kinds if kinds[kind]),
        "recurs": kinds["hybrid"],
        "declares": declares,
        "captures": declares or has_loop,
    }


def _on_stock(architecture, folder, has_weights):
    os.environ["VLLM_ACCEL_DISABLE_PATCHES"] = "all"
    trial.choose_variant(architecture)
    if not has_weights:  # Its config class must be registered in this process too.
        trial.checkpoints.write_target(architecture, folder / "target")
    trial.serve_plainly(folder, has_weights)
    return {"served": True}


def forked(log, function, *args):
    """The dict that the function returns, or `{"error": ...}`."""
    receiver, sender = _forking.Pipe(duplex=False)
    process = _forking.Process(target=_child, args=(log, sender, function, args))
    process.start()
    sender.close()
    result, imported = {"error": "died"}, []
    with suppress(EOFError):
        if receiver.poll(TIME_LIMIT_SECONDS):
            result, imported = receiver.recv()
    process.kill()
    process.join()
    _import_for_the_next(imported)
    return result


def _child(log, sender, function, args):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        result = function(*args)
    except BaseException as error:
        traceback.print_exc()
        result = {"error": repr(error)}
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send((result, list(sys.modules)))


_times_imported = {}


def _import_for_the_next(names):
    """Imports cost more than a tiny engine. What several processes needed is imported once here."""
    for name in names:
        if name in sys.modules or name.startswith(("vllm_accel", "transformers_modules")):
            continue
        _times_imported[name] = _times_imported.get(name, 0) + 1
        if _times_imported[name] == 2:
            with suppress(Exception):
                importlib.import_module(name)
    gc.freeze()


def prepare():
    """Call once, before the first `examine`."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", HF_HUB_OFFLINE="1")
    importlib.import_module("tests.support.preload")
    importlib.import_module("vllm_accel.platforms.host.worker")
    engines.inspect_models_in_process()  # A published record takes no other test shortcut.
    _do_shared_work()
    gc.freeze()
    gc.disable()


def _do_shared_work():
    """Each of these would take a process longer than its engine does."""
    from vllm_accel.compat.worker import has_kernel_registry

    if has_kernel_registry():
        importlib.import_module("vllm_accel.platforms.host.fallbacks").install()
    logging.config.dictConfig = lambda _: None
    with suppress(ImportError):  # transformers 4
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("mixtral")


def as_stored(record):
    """Without the fields that have their defaults."""
    blank = dataclasses.asdict(Record(None, None))
    return {key: value for key, value in dataclasses.asdict(record).items() if value != blank[key]}
