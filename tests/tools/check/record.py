"""Records what upstream answers for each card: `python -m tests.tools.check.record [VENDOR]`.

Run it in each release line's environment. It simulates each architecture in a process of its own.
"""

import inspect
import itertools
import json
import logging
import os
import re
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args
from unittest import mock

from tests.simulated import ascend, cases, rocm
from tests.support.line import LINE
from vllm_accel import releases
from vllm_accel.compat.attention import Layer, block_sizes
from vllm_accel.platforms.catalog import current_card
from vllm_accel.platforms.recorded import file_of
from vllm_accel.platforms.rocm.card import SWITCHES
from vllm_accel.selection.options import BlockSizes

ARCHS = {"rocm": rocm.ARCHS, "ascend": ascend.CHIPS}
ABILITIES = (
    *("is_cuda_alike", "is_sleep_mode_available", "is_cumem_allocator_available", "supports_eplb"),
    *("support_hybrid_kv_cache", "support_static_graph_mode"),
)
ON_ROCM = ("ROCM_", "TRITON_ATTN", "TRITON_MLA", "TURBOQUANT", "ULTRAQUANT", "FLEX_ATTENTION")
FEATURES = (
    *("use_kv_connector", "use_dcp", "use_batch_invariant", "has_sink", "has_sliding_window"),
    *("use_non_causal", "use_adaptive_verification"),
)
# The facts that decide together. On ROCm most objections are about one of them.
OFFERED_BY = {
    "rocm": ("kind", *SWITCHES, "use_kv_connector", "kv_cache_dtype"),
    "ascend": (
        *("kind", "target", "role", "use_dcp", "use_batch_invariant"),
        *("dtype", "kv_cache_dtype", "head_size"),
    ),
}
VARIED = {
    "rocm": [
        *[(fact,) for fact in ("head_size", "dtype", "kv_cache_dtype", "block_size", *FEATURES)],
        *[("use_non_causal", fact) for fact in ("dtype", "kv_cache_dtype", "use_dcp")],
        ("use_dcp", "has_sink"),
        ("use_dcp", "head_size", "kv_cache_dtype"),
        SWITCHES,
    ],
    "ascend": [OFFERED_BY["ascend"][1:]],
}


def on_the_simulated_platform(vendor, arch, function, *args):
    if vendor == "ascend":
        return ascend.on_ascend(function, vendor, *args, chip=arch)
    aiter = releases.pinned_set("rocm", LINE).pins["amd-aiter"][0]
    return rocm.on_rocm(function, vendor, *args, arch=arch, aiter=aiter)


def values(vendor):
    """Of each fact, the usual one first. Any other gets the commonest answer."""
    from vllm.config.cache import CacheDType

    caches = [each for each in get_args(CacheDType) if each != "auto"]
    heads = [*range(16, 641, 16), 40, 72, 100]
    if vendor == "ascend":  # Its facts multiply.
        caches, heads = ["bfloat16", "float16", "fp8", "fp8_e4m3"], [64, 80, 96, 128, 256]
    return {
        "kind": ["dense", "MLA", "sparse"],
        "target": ["LlamaForCausalLM", "Qwen3ForCausalLM"],
        "role": ["target", "draft"],
        "head_size": heads,
        "dtype": ["bfloat16", "float16", "float32"],
        "kv_cache_dtype": ["auto", *caches],
        "block_size": [None, 1, 2, 4, 8, 24, *range(16, 273, 16), 384, 512, 544, 1024],
        **{name: [False, True] for name in (*FEATURES, *SWITCHES)},
    }


class Machine:
    """Puts questions to this process's platform, which asks upstream."""

    def __init__(self, vendor, config):
        self.vendor, self.config = vendor, config
        self.backends = current_card().backends
        self.paths = {
            name: path
            for name, path in self.backends.paths().items()
            if vendor == "ascend" or name.startswith(ON_ROCM) or name == "FLASH_ATTN"
        }
        self.usual = {fact: each[0] for fact, each in values(vendor).items()}
        self._switches = None

    def layer(self, facts):
        """Also sets this process's variables and target as the facts say."""
        import torch
        from vllm._aiter_ops import rocm_aiter_ops
        from vllm.v1.attention.selector import AttentionSelectorConfig

        dense = facts.get("kind", "dense") == "dense"
        facts = self.usual | {"head_size": 128 if dense else 576} | facts
        switches = {name: str(int(facts[name])) for name in SWITCHES}
        if switches != self._switches:
            self._switches = switches
            os.environ.update(switches)
            rocm_aiter_ops.refresh_env_variables()
        if self.config:
            self.config.model_config.hf_config.architectures = [facts["target"]]
            self.config.model_config.model_arch_config.architectures = [facts["target"]]
        facts |= {"use_mla": not dense, "use_sparse": facts["kind"] == "sparse"}
        facts["dtype"] = getattr(torch, facts["dtype"])
        shape = {name: facts[name] for name in facts.keys() & AttentionSelectorConfig._fields}
        return Layer.from_selector(facts["role"], None, AttentionSelectorConfig(**shape), 16)

    def block_sizes(self, name, facts):
        from vllm.utils.import_utils import resolve_obj_by_qualname

        self.layer(facts)
        if self.vendor == "rocm" and name != "FLASH_ATTN":
            with suppress(ImportError):
                return BlockSizes(*block_sizes(resolve_obj_by_qualname(self.paths[name])))
        return BlockSizes()

    def candidates(self, facts, named=()):
        return {each.name: each for each in self.backends.candidates(self.layer(facts), named)}


@contextmanager
def machine(vendor, configured):
    from vllm.config import set_current_vllm_config

    if not configured:
        yield Machine(vendor, None)
        return
    cases.inspect_models_in_process()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        config = cases.engine_config(cases.Case(args={"dtype": "float16"}), Path(folder))
        logging.disable(logging.WARNING)  # vllm-ascend has a line for each question
        with set_current_vllm_config(config):
            yield Machine(vendor, config)


def platform_answers(vendor):
    """These are the same for each of a vendor's chips."""
    from vllm.platforms import current_platform

    asked = [name for name in ABILITIES if hasattr(type(current_platform), name)]
    return {
        "abilities": {name: getattr(current_platform, name)() for name in asked},
        "quantization": list(dict.fromkeys(current_platform.supported_quantization)),
        **(added_by_vllm_ascend() if vendor == "ascend" else {}),
    }


def added_by_vllm_ascend():
    from vllm.config import cache
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE as DTYPES
    from vllm_ascend import ascend_config

    settings = set(getattr(ascend_config.AscendConfig, "__dataclass_fields__", ()))
    if settings:  # The others are named only inside this function.
        from vllm_ascend.observability.runtime_config import ADDITIONAL_CONFIG_STRIP_KEYS

        source = inspect.getsource(ascend_config.init_ascend_config)
        settings |= {*re.findall(r'^ +"([a-z]\w+)",$', source, re.M), *ADDITIONAL_CONFIG_STRIP_KEYS}
    handled = getattr(cache, "_KV_CACHE_DTYPE_HANDLERS", {}).keys() - get_args(cache.CacheDType)
    theirs = registry.ModelRegistry.models.items()
    theirs = {name for name, entry in theirs if "vllm_ascend." in getattr(entry, "module_name", "")}
    return {
        "architectures": sorted(theirs - registry._VLLM_MODELS.keys()),
        "cache_dtypes": {name: str(DTYPES[name]).split(".")[1] for name in sorted(handled)},
        "moe_backends": sorted(getattr(type(current_platform), "get_moe_backends", dict)()),
        "settings": sorted(name for name in settings if name[0] != "_"),
    }


def record_here(vendor):
    with machine(vendor, configured=vendor == "ascend") as here:
        known, answers = values(vendor), {}

        def ask(facts, named):
            key = (*facts.items(), bool(named))
            if key not in answers:
                answers[key] = here.candidates(facts, named)
            return answers[key]

        def tree(facts, answer, fixed=None):
            fixed = fixed or {}
            if not facts:
                return answer(fixed)
            first, *rest = facts
            return branch(first, {v: tree(rest, answer, fixed | {first: v}) for v in known[first]})

        def backend(name):
            def objections(facts):
                return list(ask(facts, here.paths)[name].rejections)

            def sizes(facts):
                found = here.block_sizes(name, facts)
                return [list(found.exactly), list(found.multiples_of)]

            return {
                "usual": tree(["kind"], objections),
                "variations": [tree(["kind", *facts], objections) for facts in VARIED[vendor]],
                "block_sizes": tree(SWITCHES if vendor == "rocm" else (), sizes),
            }

        def offered(facts):
            return [[name, each.automatic] for name, each in ask(facts, ()).items()]

        return {
            **platform_answers(vendor),
            "paths": [list(pair) for pair in here.paths.items()],
            "offered": tree(OFFERED_BY[vendor], offered),
            "backends": {name: backend(name) for name in here.paths},
        }


def branch(fact, nodes):
    """A node that decides on `fact`, unless that makes no difference."""
    texts = {value: json.dumps(node) for value, node in nodes.items()}
    [(commonest, _)] = Counter(texts.values()).most_common(1)
    if fact == "target":  # The usual one stands for all but the few that upstream singles out.
        commonest = next(iter(texts.values()))
    when = [
        [[value for value in texts if texts[value] == text], json.loads(text)]
        for text in dict.fromkeys(texts.values())
        if text != commonest
    ]
    otherwise = json.loads(commonest)
    return {"on": fact, "when": when, "else": otherwise} if when else otherwise


def merge(by_arch):
    def across(pick, tables):
        return branch("arch", {arch: pick(table) for arch, table in tables.items()})

    def backend(name):
        having = {a: t["backends"][name] for a, t in by_arch.items() if name in t["backends"]}
        usual = across(lambda each: each["usual"], having)
        count = len(next(iter(having.values()))["variations"])
        variations = [across(lambda each, i=i: each["variations"][i], having) for i in range(count)]
        return {
            "usual": usual,
            "variations": [tree for tree in variations if tree != usual],
            "block_sizes": across(lambda each: each["block_sizes"], having),
        }

    names = sorted(set(itertools.chain(*(table["backends"] for table in by_arch.values()))))
    return {
        **next(iter(by_arch.values())),
        "paths": across(lambda table: table["paths"], by_arch),
        "offered": across(lambda table: table["offered"], by_arch),
        "backends": {name: backend(name) for name in names},
    }


def main(vendors):
    from tests.tools.check.record import (
        record_here,
    )  # under its own name, so that the simulated platform can import it

    for vendor in vendors:
        table = merge(
            {arch: on_the_simulated_platform(vendor, arch, record_here) for arch in ARCHS[vendor]}
        )
        backends = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in table.pop("backends").items()]
        lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in table.items()]
        text = "\n".join(["{", *lines, ' "backends": {', ",\n".join(backends), " }", "}", ""])
        file_of(vendor, LINE).write_text(text)


if __name__ == "__main__":
    main(sys.argv[1:] or ARCHS)
