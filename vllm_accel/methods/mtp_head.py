"""Whether a target's checkpoint holds the MTP head that vLLM is about to build."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from vllm_accel.checkpoint import tensors
from vllm_accel.checkpoint.sources import Source
from vllm_accel.compat.configs import Model, Speculation
from vllm_accel.findings import Finding, refusal

COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "mtp_config")
ANOTHER_METHOD = 'a trained draft, or "method": "ngram"'
_LAYER = re.compile(r"^(?!.*(vis(ion|ual)|audio))(?:.*\.)?layers\.(\d{1,6})\.")
_PACKED = ("qweight", "_packed", "weight_scale", "_scale_inv")
# Where each format lists the modules that it has left as they were.
_EXCEPTIONS = {
    "compressed-tensors": "ignore",
    "fp8": "ignored_layers",
    "quark": "exclude",
    "modelopt": "exclude_modules",
    "gptq": "dynamic",
    "awq": "modules_to_not_convert",
}
# vLLM builds these heads by the config alone, in these formats. Elsewhere it has remedies.
_BY_THE_CONFIG = ("deepseek_mtp", "glm4_moe_mtp", "mimo_mtp", "ernie_mtp", "qwen3_next_mtp")
_NEVER_GUESSED = ("compressed-tensors", "fp8")


@dataclass(frozen=True)
class Head:
    tensors: tuple[str, ...]
    """Their names in the checkpoint."""
    target_is_packed: bool = False
    apart: str | None = None
    """A file that is named for the head, and is not among those that vLLM usually loads."""

    @property
    def lacks_lm_head(self) -> bool:
        """Whether it has the norm of DeepSeek's `shared_head`, and nothing else of it."""
        parts = [name for name in self.tensors if ".shared_head." in name]
        return bool(parts) and all(".shared_head.norm." in name for name in parts)


def belongs_to_head(name: str, depth: int) -> bool:
    """Tell a head's tensor by its name, or by a layer number past the target's last."""
    layer = _LAYER.match(name)
    return bool(re.search("mtp|nextn", name.lower()) or (layer and 0 < depth <= int(layer[3])))


def is_declared(target: Model) -> bool:
    return any(config.get(key) for config in (target.fields, target.text_fields) for key in COUNTS)


def read(source: Source, depth: int) -> Head:
    """Find the head, from the index alone where there is one. Raises CheckpointError."""
    names = tensors.names(source)
    own = {name: None for name in names if belongs_to_head(name, depth)}
    others = sorted(source.files - set(tensors.weight_files(source)[0]))
    apart = (file for file in others if "mtp" in file.lower() and file.endswith(".safetensors"))
    return Head(tuple(own), _is_packed([n for n in names if n not in own]), next(apart, None))


def findings(head: Head, speculation: Speculation) -> Iterator[Finding]:
    target, draft = speculation.target, speculation.draft
    assert draft is not None
    kind = str(draft.fields.get("model_type"))
    if head.tensors:
        yield from _of_the_contents(head, target, kind)
    elif head.apart:
        yield refusal(
            "mtp-head-missing",
            f"The target's index does not list {head.apart}, and vLLM loads no other files for "
            "most models. Add that file's tensors to the index, in a copy of the target.",
            unconfirmed=True,
        )
    elif is_declared(target) or kind.endswith("_mtp"):
        yield refusal(
            "mtp-head-missing",
            f"{target.name} is of a model with an MTP head, but holds none of the head's tensors. "
            "Fine-tuning and quantising usually drop them, and the head would then guess noise. "
            f"Use a checkpoint that has kept it, {ANOTHER_METHOD}.",
        )
    elif "MTP" not in draft.architecture:
        yield refusal("mtp-head-missing", f"{target.name} has no MTP head. Use {ANOTHER_METHOD}.")


def _of_the_contents(head: Head, target: Model, kind: str) -> Iterator[Finding]:
    def has(part: str) -> bool:
        return any(part in name for name in head.tensors)

    if has("markov_head") and not has("enorm"):
        yield refusal(
            "draft-method",
            f"By its tensors, the head of {target.name} is a DSpark draft, but the method is mtp. "
            'Set "method": "dspark". vLLM 0.23 and earlier lack that method, so there you need a '
            "later release, or a checkpoint with an MTP head.",
        )
    config = target.fields.get("quantization_config")
    if not isinstance(config, dict) or not head.target_is_packed or _is_packed(head.tensors):
        return
    method = str(config.get("quant_method")).lower()
    modules = [name.removesuffix(".weight") for name in head.tensors if "_proj." in name]
    if method in _EXCEPTIONS and modules and not _may_spare(config, modules[-1], target.depth):
        yield refusal(
            "mtp-head-unquantised",
            f"The target is quantised ({method}), but its MTP head is not, and its config does not "
            f"say so. vLLM would build {modules[-1]} and its like quantised. In a copy of "
            f"config.json, add the head's modules to quantization_config.{_EXCEPTIONS[method]}.",
            unconfirmed=not (kind in _BY_THE_CONFIG and method in _NEVER_GUESSED),
        )


def _is_packed(names: Collection[str]) -> bool:
    return any(name.endswith(_PACKED) for name in names)


def _may_spare(config: object, module: str, depth: int) -> bool:
    """Tell whether anything in a quantisation config could keep this module as it is."""
    if isinstance(config, dict):
        groups = config.get("config_groups") or {}
        chosen = any(part.get("targets") != ["Linear"] for part in groups.values())
        listed = any(value for key, value in config.items() if "to_quantize" in key)
        return chosen or listed or _may_spare([*config, *config.values()], module, depth)
    if isinstance(config, list):
        return any(_may_spare(part, module, depth) for part in config)
    if not isinstance(config, str):
        return False
    if belongs_to_head(config.removeprefix("re:").replace("\\", "") + ".", depth):
        return True
    with suppress(re.error):
        if config.startswith(("re:", "-:")):
            return bool(re.match(config.partition(":")[2], module))
    return fnmatchcase(module, config)
