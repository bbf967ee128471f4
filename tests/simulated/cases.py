"""Builds a full engine config for a case, and asks vLLM for backends as its layers would."""

import copy
import importlib
import inspect
import json
import logging
import os
import re
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.support.engines import inspect_models_in_process

_SHARED = {
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 262144,
    "torch_dtype": "bfloat16",
}
_DENSE = {**_SHARED, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
_MLA = {
    **_SHARED,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 64,
    "num_experts_per_tok": 8,
}
MODELS = {
    "dense": {**_DENSE, "model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "mla": {**_MLA, "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "minimax": {
        **_DENSE,
        "model_type": "minimax_m2",
        "architectures": ["MiniMaxM2ForCausalLM"],
        "auto_map": {"AutoConfig": "configuration.MiniMaxM2Config"},
        "num_attention_heads": 48,
        "num_local_experts": 64,
        "num_experts_per_tok": 8,
    },
}
# Published checkpoints bring this class with them, and transformers 4 lacks it.
_MINIMAX_CONFIG = """from transformers import PretrainedConfig

class MiniMaxM2Config(PretrainedConfig):
    model_type = "minimax_m2"
"""
DRAFTS = {
    "dense": {**MODELS["dense"], "architectures": ["LlamaForCausalLMEagle3"]},
    "mla": {**_MLA, "model_type": "kimi_k2", "architectures": ["Eagle3DeepseekV2ForCausalLM"]},
}


@dataclass(frozen=True)
class Case:
    target: str = "dense"
    draft: str | None = "dense"
    tokens: int = 3
    args: dict = field(default_factory=dict)
    """For EngineArgs."""
    speculative: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    shape: dict = field(default_factory=dict)
    """Changes to the target's config.json."""
    draft_shape: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    """Further JSON files of the target's, by name."""
    layer: dict = field(default_factory=dict)
    """What the target's layer tells vLLM's selector and its config does not, such as sinks."""


@dataclass
class Outcome:
    target: str | None = None
    """The class name of the backend."""
    draft: str | None = None
    error: str | None = None
    failed_in: str | None = None
    """`config`, or the model whose layer was being built."""
    log: list = field(default_factory=list)
    """Our records, and vLLM's about variables, as `LEVEL: message`."""
    plan: object = None
    config: dict = field(default_factory=dict)
    compile_key: dict = field(default_factory=dict)

    @property
    def backends(self):
        return self.target, self.draft

    @property
    def told(self):
        """By role, the backend and the reason that the log gives last."""
        told = {}
        for line in "\n".join(self.log).splitlines():
            if planned := re.search(r" (target|draft) (\w+): (.*)", line):
                told[planned[1]] = planned[2], planned[3]
            if unforeseen := re.match(r"INFO: Using (\w+) for the (\w+)'s .*?: (.*)\.", line):
                told[unforeseen[2]] = unforeseen[1], unforeseen[3]
        return told

    @property
    def warnings(self):
        return [line for line in self.log if line.startswith("WARNING")]


def run_cases(cases):
    """The Outcome of each Case in a dict. Call it in a simulated platform's process."""
    inspect_models_in_process()
    with tempfile.TemporaryDirectory() as folder:
        return {name: _run(case, Path(folder)) for name, case in cases.items()}


def run_on_stock(cases):
    """Like run_cases, in a vLLM that loads every plugin but ours."""
    groups = ("vllm.platform_plugins", "vllm.general_plugins")
    names = {entry.name for group in groups for entry in entry_points(group=group)}
    os.environ["VLLM_PLUGINS"] = ",".join(names - {"accel"})
    return run_cases(cases)


def platform_name():
    from vllm.platforms import current_platform

    return f"{type(current_platform).__module__}.{type(current_platform).__name__}"


def engine_config(case, folder):
    from vllm.config import KVTransferConfig
    from vllm.engine.arg_utils import EngineArgs

    speculative = dict(case.speculative)
    if case.draft:
        shape = {**DRAFTS[case.draft], "num_hidden_layers": 1, **case.draft_shape}
        path = _write(folder / "draft", {"config.json": shape})
        speculative = {"method": "eagle3", "model": path, **speculative}
    if speculative:
        speculative["num_speculative_tokens"] = case.tokens
    shape = {**MODELS[case.target], **case.shape}
    target = _write(folder / "target", {"config.json": shape, **case.files})
    args = {"max_model_len": 4096, "skip_tokenizer_init": True, **copy.deepcopy(case.args)}
    if "auto_map" in shape:
        Path(target, "configuration.py").write_text(_MINIMAX_CONFIG)
        args["trust_remote_code"] = True
    if transfer := args.get("kv_transfer_config"):
        args["kv_transfer_config"] = KVTransferConfig(**transfer)
    if args.get("tensor_parallel_size", 1) > 1:
        args.setdefault("distributed_executor_backend", "mp")
    engine_args = EngineArgs(target, speculative_config=speculative or None, **args)
    return engine_args.create_engine_config()


def backend_of(config, role, **layer):
    """The class that vLLM's own selector gives to one of that model's layers."""
    from vllm.compilation.backends import set_model_tag
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    def ask(model):
        latent = getattr(model.hf_config, "kv_lora_rank", None)
        heads = model.get_num_attention_heads(config.parallel_config) if latent else None
        taken = layer.keys() & inspect.signature(get_attn_backend).parameters.keys()
        return get_attn_backend(
            latent + model.hf_config.qk_rope_head_dim if latent else model.get_head_size(),
            model.dtype,
            config.cache_config.cache_dtype,
            use_mla=bool(latent),
            num_heads=heads,
            **{name: layer[name] for name in taken},
        )

    if role == "target":
        with set_current_vllm_config(config):
            return ask(config.model_config)
    if config.speculative_config.method in ("dflash", "dspark"):
        return _while_a_block_draft_loads(config, ask)
    with set_current_vllm_config(_as_the_draft_sees_it(config)), set_model_tag("eagle_head"):
        return ask(config.speculative_config.draft_model_config)


def _while_a_block_draft_loads(config, ask):
    """Upstream's own loader prepares the config and the tag, and is stopped at the weights."""
    from vllm.compilation.backends import set_model_tag
    from vllm.config import set_current_vllm_config

    def get_model(vllm_config, model_config):
        with set_current_vllm_config(vllm_config):
            raise StopIteration(ask(model_config))

    speculative = config.speculative_config
    try:
        if not hasattr(speculative, "speculator_config"):
            from vllm.v1.spec_decode.dflash import DFlashProposer

            proposer = object.__new__(DFlashProposer)
            vars(proposer).update(
                vllm_config=config, speculative_config=speculative, dflash_causal=False
            )
            with set_model_tag("eagle_head"), set_current_vllm_config(config):
                get_model(proposer._create_draft_vllm_config(), speculative.draft_model_config)
        method = speculative.method
        loader = importlib.import_module(f"vllm.v1.worker.gpu.spec_decode.{method}.utils")
        with (
            mock.patch("vllm.model_executor.model_loader.get_model", get_model),
            mock.patch.object(loader, "get_model", get_model, create=True),
            set_current_vllm_config(config),
        ):
            return getattr(loader, f"load_{method}_model")(None, config)
    except StopIteration as stopped:
        return stopped.value


def _as_the_draft_sees_it(config):
    """By the first model runner's own code, where that runner would serve."""
    from vllm.config import set_current_vllm_config

    if getattr(config, "use_v2_model_runner", True):
        return config
    from vllm.v1.spec_decode.llm_base_proposer import SpecDecodeBaseProposer

    proposer = SimpleNamespace(vllm_config=config, speculative_config=config.speculative_config)
    with set_current_vllm_config(config):
        return SpecDecodeBaseProposer._create_draft_vllm_config(proposer)


def _run(case, folder):
    from vllm import envs

    from vllm_accel.plan.apply import plan_of

    outcome, stage = Outcome(), "config"
    with as_a_new_process(case.env), recording(outcome.log):
        try:
            config = engine_config(case, folder)
            outcome.config, outcome.plan = _settled(config, folder), plan_of(config)
            for stage in ("target", "draft") if case.draft else ("target",):
                backend = backend_of(config, stage, **(case.layer if stage == "target" else {}))
                setattr(outcome, stage, backend.__name__)
        except ValueError as error:
            outcome.error, outcome.failed_in = str(error), stage
        outcome.compile_key = envs.compile_factors() | {"VLLM_PLUGINS": None}
    return outcome


@contextmanager
def as_a_new_process(env):
    """Undo what earlier cases left behind, since a process for each would take too long."""
    from vllm import envs, logger, plugins
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.platforms import current_platform
    from vllm.v1.attention import selector

    from vllm_accel.plugin import general_plugin

    plugins.load_general_plugins()
    with mock.patch.dict(os.environ, env), mock.patch.dict(envs.environment_variables):
        logger._print_info_once.cache_clear()
        logger._print_warning_once.cache_clear()
        if hasattr(type(current_platform), "accel_card"):
            general_plugin()
        rocm_aiter_ops.refresh_env_variables()
        if hasattr(ascend := sys.modules.get("vllm_ascend.utils"), "_ENABLE_SP"):
            ascend._ENABLE_SP = None
            sys.modules["vllm_ascend.ascend_config"].clear_ascend_config()
        selector._cached_get_attn_backend.cache_clear()
        yield


@contextmanager
def recording(lines):
    """Not a handler, because vLLM replaces those as it builds its first config."""
    handle = logging.Logger.handle

    def record_and_handle(logger, record):
        message = record.getMessage()
        if (
            logger.name.startswith(("vllm.vllm_accel.plan", "vllm.vllm_accel.guard"))
            or "Unknown vLLM env" in message
        ):
            lines.append(f"{record.levelname}: {message}")
        handle(logger, record)

    with mock.patch.object(logging.Logger, "handle", record_and_handle):
        yield


def _settled(config, folder):
    """Every field of the parts that a platform adjusts, as text that two processes can compare."""
    parts = ("attention", "cache", "compilation", "parallel", "scheduler")
    fields = {
        f"{part}.{name}": value
        for part in parts
        for name, value in vars(getattr(config, f"{part}_config")).items()
        if "port" not in name
    }
    model = config.model_config
    fields |= {"additional": config.additional_config, "dtype": model.dtype}
    fields["quantization"] = model.quantization
    if draft := getattr(config.speculative_config, "draft_model_config", None):
        fields["draft class"] = draft.registry.models.get(draft.architecture)
    return {name: repr(value).replace(str(folder), "") for name, value in fields.items()}


def _write(folder, files):
    # vLLM and transformers remember a config by its path.
    folder = folder.with_name(f"{folder.name}-{abs(hash(json.dumps(files)))}")
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
