"""Versions, for the few things that no probe of the code can tell."""

from dataclasses import dataclass
from importlib import metadata

from packaging.version import InvalidVersion, Version


@dataclass(frozen=True)
class Span:
    """The releases from `began` up to, and without, `fixed`. None leaves that end open.

    Where the exact release is not known, an end is the nearest one whose source was read.
    """

    began: str | None = None
    fixed: str | None = None

    def __contains__(self, version: Version | None) -> bool:
        """An unknown version is taken to be in a span only if every version is."""
        if version is None:
            return self == EVERY_RELEASE
        return (self.began is None or version >= Version(self.began)) and (
            self.fixed is None or version < Version(self.fixed)
        )

    def may_include(self, version: Version | None) -> bool:
        """Tell whether a version is in the span, counting one that cannot be read as in it."""
        return version is None or version in self


EVERY_RELEASE = Span()


def vllm_version() -> str:
    """Return the running vLLM's version. Every question about the release starts here."""
    import vllm

    return vllm.__version__


def vllm_release() -> Version | None:
    """Parse `vllm_version`. None for a clone without tags, which is 0.1.dev1 at any age."""
    release = _public(vllm_version())
    return Version(release.base_version) if release and release.release > (0, 2) else None


def installed_version(*distributions: str) -> Version | None:
    """Return the version of the first that is installed, without a vendor's build tag."""
    packages = (package for name in distributions for package in metadata.distributions(name=name))
    return next((_public(package.version) for package in packages), None)


def _public(text: str) -> Version | None:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        return None
