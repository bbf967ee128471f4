"""Fits a draft to a target whose residual stream ModelSlim has rotated (QuaRot).

With the rotation Q, the target's states are `s @ Q`, so `fc` becomes `fc @ Q`, state by state. A
rotation keeps a state's RMS, so a norm before `fc` still works once its weights have moved into it.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_accel.checkpoint import CheckpointError, json_files, tensors
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.compat.configs import Speculation
from vllm_accel.findings import Finding, note, refusal, warning
from vllm_accel.methods.eagle import fields, layout
from vllm_accel.methods.reader import EMBEDDINGS, MODELSLIM

if TYPE_CHECKING:
    from torch import Tensor

ROTATION = "global_rotation"


def rotation_file(target: str) -> Path | None:
    """As vllm-ascend finds it, which is only in a local folder."""
    try:
        folder = Folder.at(target, Path(target))
        described = json_files.read_object(folder, MODELSLIM, json_files.MAX_TABLE_BYTES)
        return Path(target, described["optional"]["quarot"]["rotation_map"][ROTATION])
    except (CheckpointError, KeyError, TypeError):
        return None


def findings(speculation: Speculation, lacks_head: bool) -> Iterator[Finding]:
    if rotation_file(speculation.target.name) is None:
        return
    draft = speculation.draft_fields
    llama = fields.architecture(draft) not in (*fields.MLA, fields.QWEN3)
    obstacles = {
        "takes the target's final state": not fields.uses_aux_states(draft),
        "has no lm_head of its own": lacks_head,
        "has both norm_before_fc and fc_norm": draft.get("norm_before_fc") and draft.get("fc_norm"),
        "takes other than the three states that vllm-ascend rotates": llama
        and fields.state_count(draft) != 3,
    }
    if fields.architecture(draft) not in fields.KNOWN:
        return
    if why := [what for what, holds in obstacles.items() if holds]:
        yield refusal(
            "ascend-quarot-draft",
            f"The target is rotated (QuaRot), and the draft cannot follow it: it {why[0]}. "
            "Use another draft, or a target that is quantised without a rotation.",
        )
    else:
        yield note(
            "ascend-quarot",
            "The target is rotated (QuaRot), so the draft is rotated as it loads. It must be one "
            "that was made for the original model.",
        )


def of_other_drafts(speculation: Speculation) -> Iterator[Finding]:
    """vllm-ascend 0.35 rotates DSpark and DFlash2 drafts, and no release rotates plain DFlash."""
    classes = speculation.draft_fields.get("architectures") or ()
    plain = "DFlashDraftModel" in classes and not (
        speculation.draft and speculation.draft.quantization
    )
    if plain and rotation_file(speculation.target.name):
        yield warning(
            "ascend-quarot-draft",
            "The target is rotated (QuaRot), and vllm-ascend does not rotate a DFlash draft "
            "(https://github.com/vllm-project/vllm-ascend/issues/11978). Unless this one was "
            "rotated when it was made, none of its tokens is accepted. Use an Eagle3 draft, or a "
            "target that is quantised without a rotation.",
        )


def with_norms_in_fc(weights: Iterable[tuple[str, "Tensor"]]) -> dict[str, "Tensor"]:
    """The same function, in a form that a rotation of `fc` alone leaves right."""
    import torch

    found = dict(weights)
    names = {layout.canonical(name): name for name in found}
    norms = [name for name in ("input_norm.weight",) if name in names]
    norms = norms or [f"fc_norm.{at}.weight" for at in range(sum("fc_norm." in n for n in names))]
    fc = names.get("fc.weight")
    if norms and fc and found[fc].is_floating_point():
        scale = torch.cat([found[names[each]].float() for each in norms])
        found[fc] = (found[fc].float() * scale).to(found[fc].dtype)
        found |= {names[each]: torch.ones_like(found[names[each]]) for each in norms}
    return found


def rotated(weights: dict[str, "Tensor"], target: str, file: Path) -> dict[str, "Tensor"]:
    """For the draft classes that vllm-ascend leaves out."""
    names = {layout.canonical(name): name for name in weights}
    fc = weights[names["fc.weight"]]
    rotation = _tensor(file, ROTATION).float()
    by_state = fc.float().unflatten(1, (-1, len(rotation))) @ rotation
    changed = {names["fc.weight"]: by_state.flatten(1).to(fc.dtype)}
    if EMBEDDINGS[0] not in names:  # It would otherwise share the target's rotated ones.
        changed[EMBEDDINGS[0]] = (_embeddings(target).float() @ rotation.T).to(fc.dtype)
    return weights | changed


def _embeddings(target: str) -> "Tensor":
    folder = Folder.at(target, Path(target))
    held = dict(tensors.in_files(folder, tensors.weight_files(folder)[0]))
    name = min((name for name in held if name.endswith(EMBEDDINGS)), key=len)
    return _tensor(folder.path / held[name].file, name)


def _tensor(file: Path, name: str) -> "Tensor":
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)
