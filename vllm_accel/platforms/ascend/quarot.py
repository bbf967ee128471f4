"""Fits a draft to a target whose residual stream ModelSlim has rotated (QuaRot).

With the rotation Q, the target's states are `s @ Q`, so `fc` becomes `fc @ Q`, state by state. A
rotation keeps a state's RMS, so a norm before `fc` still works once its weights have moved into it.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_accel.checkpoint import CheckpointError, json_files, tensors
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.methods.eagle import layout
from vllm_accel.methods.eagle.reader import EMBEDDINGS, MODELSLIM

if TYPE_CHECKING:
    from torch import Tensor

ROTATION, HEAD = "global_rotation", "lm_head.weight"


def rotation_file(target: str) -> Path | None:
    """Find the target's rotation as vllm-ascend does, which is only in a local folder."""
    try:
        folder = Folder.at(target, Path(target))
        described = json_files.read_object(folder, MODELSLIM, json_files.MAX_TABLE_BYTES)
        return Path(target, described["optional"]["quarot"]["rotation_map"][ROTATION])
    except (CheckpointError, KeyError, TypeError):
        return None


def with_norms_in_fc(weights: Iterable[tuple[str, "Tensor"]]) -> dict[str, "Tensor"]:
    """Move the weights of the norms before `fc` into it, so that rotating `fc` alone is right."""
    import torch

    by_name = dict(weights)
    names = {layout.canonical(name): name for name in by_name}
    norms = [name for name in ("input_norm.weight",) if name in names]
    norms = norms or [f"fc_norm.{at}.weight" for at in range(sum("fc_norm." in n for n in names))]
    fc = names.get("fc.weight")
    if norms and fc and by_name[fc].is_floating_point():
        scale = torch.cat([by_name[names[norm]].float() for norm in norms])
        by_name[fc] = (by_name[fc].float() * scale).to(by_name[fc].dtype)
        by_name |= {names[norm]: torch.ones_like(by_name[names[norm]]) for norm in norms}
    return by_name


def with_own_tables(weights: dict[str, "Tensor"], target: str, file: Path) -> dict[str, "Tensor"]:
    """Add the embeddings and the head that the draft would borrow, turned back from the rotation.

    ModelSlim has folded the target's final norm into its head, and that cannot be undone.
    """
    names = {layout.canonical(name): name for name in weights}
    rotation, dtype = _tensor(file, ROTATION).float(), weights[names["fc.weight"]].dtype
    tables = {EMBEDDINGS[0]: EMBEDDINGS, HEAD: (HEAD, *EMBEDDINGS)}  # A head may be tied.
    return weights | {
        name: (_table(target, endings).float() @ rotation.T).to(dtype)
        for name, endings in tables.items()
        if name not in names
    }


def rotated(weights: dict[str, "Tensor"], file: Path) -> dict[str, "Tensor"]:
    """Rotate `fc`, for a draft whose class vllm-ascend leaves out."""
    name = next(name for name in weights if layout.canonical(name) == "fc.weight")
    rotation = _tensor(file, ROTATION).float()
    by_state = weights[name].float().unflatten(1, (-1, len(rotation))) @ rotation
    return weights | {name: by_state.flatten(1).to(weights[name].dtype)}


def _table(target: str, endings: tuple[str, ...]) -> "Tensor":
    """Read the target's tensor whose name has the first of these endings that any name has."""
    folder = Folder.at(target, Path(target))
    held = dict(tensors.in_files(folder, tensors.weight_files(folder)[0]))
    name = next(name for end in endings for name in sorted(held, key=len) if name.endswith(end))
    return _tensor(folder.path / held[name].file, name)


def _tensor(file: Path, name: str) -> "Tensor":
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)
