"""A kind of card."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    vendor: str
    """The name of its folder in platforms/."""
    arch: str
    """AMD's LLVM target, or vllm-ascend's chip family. Empty if it could not be read."""
    name: str
    memory_gib: int | None = None
    """Of one device as vLLM sees it, which is half of an MI250 or an A3. None where it varies."""
    aliases: tuple[str, ...] = ()
    source: str = ""
    known: bool = True


def family(vendor: str, brand: str, arch: str, devices: Iterable[Device]) -> Device:
    """A card of which only the architecture is known. It need not be among `devices`."""
    names = [device.name for device in devices if device.arch == arch]
    members = f" ({', '.join(names)})" if names not in ([], [arch]) else ""
    return Device(vendor, arch, f"{brand} {arch}".strip() + members, known=bool(names))
