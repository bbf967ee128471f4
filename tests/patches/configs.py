"""Real vLLM configs for the patches' tests. Call the functions in an `isolated` process."""

import json

from tests.support import engines
from tests.support.drafts import STYLES
from vllm_accel.methods.eagle.fields import IDS_KEY

STOCK = {"VLLM_ACCEL_MODE": "report"}


def eagle3(folder, ids=None, style="llama", **fields):
    """Speculative settings for a draft that has a config and no weights."""
    folder.mkdir(exist_ok=True)
    config = STYLES[style] | fields | ({IDS_KEY: ids} if ids else {})
    (folder / "config.json").write_text(json.dumps(config))
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 2}


def engine_config(target, speculative=None, **engine_args):
    from vllm import EngineArgs

    engines.inspect_models_in_process()
    engine_args = engines.SMALL | target.engine_args | engine_args
    speculative = speculative and dict(speculative)  # vLLM adds to it
    arguments = EngineArgs(str(target.path), speculative_config=speculative, **engine_args)
    return arguments.create_engine_config()


def draft_ids(config):
    return getattr(config.speculative_config.draft_model_config.hf_config, IDS_KEY, None)


def refusal(function, *args, **kwargs):
    """The error that the call raises, as text, or None."""
    try:
        function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def patch_states():
    from vllm_accel.patching.registry import registry

    return {patch.name: registry().status(patch).state.value for patch in registry().patches}
