"""Runs `check` on a published command, with small models in place of its checkpoints."""

import inspect
import json
import os
import re
import sys
import traceback
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

from tests.simulated import cases
from tests.support.line import LINE
from tests.tools.check import families
from tests.tools.check.running import check
from vllm_accel.tools.variables import for_a_card

SPECULATIVE = re.compile(r"--speculative[-_]config")
NO_OTHER_PACKAGES = {"VLLM_USE_MODELSCOPE": "0", "VLLM_USE_FASTOKENS": "0"}


def with_small_models(root, name, command):
    """Return the command's variables and words. `name` may tell the family."""
    layers = command.variables.get("VLLM_PP_LAYER_PARTITION", "8")
    quantization = dict(pairwise(command.flags)).get("--quantization")
    target = families.target(root, name, sum(map(int, layers.split(","))), quantization)
    flags = [re.sub(r"^\d+(\.\d+){3}$", "127.0.0.1", flag) for flag in command.flags]
    for place in range(1, len(flags)):
        if flags[place - 1] == "--tokenizer":
            flags[place] = str(target)
        if flags[place - 1] == "--chat-template":  # a file that the tutorial has its reader write
            flags[place] = "{{ messages }}"
        if SPECULATIVE.fullmatch(flags[place - 1]):
            config = json.loads(flags[place])
            if "model" in config and config["method"] in families.DRAFTS:
                config["model"] = str(families.draft(root / config["method"], config["method"]))
            flags[place] = json.dumps(config)
    return command.variables, [str(target), *flags]


def checked(root, name, command, device):
    variables, words = with_small_models(root, name, command)
    assignments = [f"{variable}={value}" for variable, value in variables.items()]
    whole = [*assignments, "vllm", "serve", *words]
    return check(whole[0], None, *whole[1:], "--device", device, "--device-memory", "64")


def vendors_refusals(commands):
    """Return what stock vllm-ascend raises for each command, or None. Call it in `on_ascend`."""
    cases.run_on_stock({})
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA

    connector = type("WithoutMooncake", (KVConnectorBase_V1, SupportsHMA), {})
    with mock.patch.object(KVConnectorFactory, "get_connector_class", return_value=connector):
        return {name: _vendors_refusal(*command) for name, command in commands.items()}


def _vendors_refusal(variables, words):
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from vllm_accel.tools import serve_command

    with cases.as_a_new_process(for_a_card(variables, "ascend") | NO_OTHER_PACKAGES):
        sys.modules["vllm_ascend.utils"]._IS_MOE_MODEL = None
        try:
            arguments = serve_command.parse(words[0], words[1:])
            given = AsyncEngineArgs.from_cli_args(arguments)
            given.speculative_config = given.speculative_config or None
            given.distributed_executor_backend, given.skip_tokenizer_init = "mp", True
            given.reasoning_parser = ""
            if given.quantization == "ascend":  # The small models have no such description.
                given.quantization = None
            config = given.create_engine_config(UsageContext.OPENAI_API_SERVER, arguments.headless)
            _as_a_worker_starts(config)
        except Exception as error:
            return f"{error!r} in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return None


def _as_a_worker_starts(config):
    """Call the vendor's own checks of its runner and its proposer, which need no card."""
    on_310p = os.environ["SIMULATED_ASCEND_CHIP"] == "310P"
    speculative = config.speculative_config
    if LINE >= "0.35":
        from vllm_ascend._310p.worker.v2.model_runner import NPUModelRunner310V2
        from vllm_ascend.worker.v2.pcp_manager import AscendPCPManager

        if on_310p:
            NPUModelRunner310V2._validate_config(config)
        AscendPCPManager.validate_config(config, False)
        if speculative and not on_310p:
            _as_the_first_draft_is_verified(config)
    elif on_310p and config.kv_transfer_config:
        from vllm_ascend._310p.model_runner_310p import NPUModelRunner310

        NPUModelRunner310.initialize_kv_cache_tensors(SimpleNamespace(vllm_config=config), None)
    elif speculative:
        from vllm_ascend import spec_decode

        proposers = {name: mock.DEFAULT for name in vars(spec_decode) if "Proposer" in name}
        with mock.patch.multiple(spec_decode, **proposers):
            spec_decode.get_spec_decode_method(speculative.method, config, None, None)
        if LINE == "0.23" and speculative.use_eagle():
            _as_the_proposer_starts(config)


def _as_the_first_draft_is_verified(config):
    import torch
    from vllm_ascend.worker.v2.spec_decode import lmhead_tp_utils, rejection_sampler_utils

    speculative, sample = config.speculative_config, rejection_sampler_utils.rejection_sample
    mixin = next(x for x in vars(lmhead_tp_utils).values() if hasattr(x, "compute_draft_logits"))
    speculator = mock.Mock(use_local_argmax_reduction=speculative.use_local_argmax_reduction)
    mixin._lmhead_tp_validate_draft_sampling(speculator)
    parameters = inspect.signature(sample).parameters
    arguments = {name: None for name, one in parameters.items() if one.default is one.empty}
    arguments["temperature"], arguments["use_fp64"] = (
        torch.ones(1),
        config.model_config.use_fp64_gumbel,
    )
    if speculative.rejection_sample_method == "fly":
        arguments["fly_window_size"] = speculative.fly_window_size
    with suppress(AttributeError):  # Past its checks, it finds that it has no tensors.
        sample(**arguments)


def _as_the_proposer_starts(config):
    from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer as Proposer
    from vllm_ascend.worker.model_runner_v1 import NPUModelRunner

    speculative = config.speculative_config
    proposer = SimpleNamespace(**vars(config))
    proposer.use_cuda_graph = (
        NPUModelRunner._use_aclgraph(proposer) and not speculative.enforce_eager
    )
    Proposer._raise_if_padded_drafter_batch_disabled_and_full_graph_enabled(proposer)
