"""Finds a checkpoint by its name, where vLLM would: a folder, a cache, or the hub that it uses."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from vllm_accel.causes import first_line
from vllm_accel.checkpoint.errors import CheckpointError, Uninspectable, Unreachable
from vllm_accel.checkpoint.json_files import CONFIG
from vllm_accel.checkpoint.sources import Folder, Source


@dataclass(frozen=True)
class Access:
    """The settings of vLLM's that decide which files a name stands for."""

    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = None
    may_download: bool = False
    """Whether weights may be fetched from a hub that cannot send a part of a file."""


def locate(name: str, access: Access) -> Source:
    """Find the checkpoint that vLLM would load under this name. Raises Uninspectable."""
    # os.path, because pathlib raises on a name that is too long or may not be searched.
    if not os.path.isdir(name) or "VLLM_MODEL_REDIRECT_PATH" in os.environ:  # noqa: PTH112
        from vllm.transformers_utils.utils import maybe_model_redirect

        name = maybe_model_redirect(name)
    if os.path.isdir(name):  # noqa: PTH112
        # Offline, vLLM has already turned a name into its snapshot in the cache.
        return Folder.at(name, Path(name), cache=Path(name).parent.name == "snapshots")
    if "://" in name:
        raise Uninspectable(f"{name} is in object storage, which only vLLM's loader reads.")
    if os.path.isfile(name):  # noqa: PTH113
        raise Uninspectable(f"{name} is one file, not a folder with a {CONFIG}.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Unreachable(f"There is no folder {name}.")

    from vllm import envs

    return _on_modelscope(name, access) if envs.VLLM_USE_MODELSCOPE else _on_the_hub(name, access)


@dataclass(frozen=True)
class Repository(Source):
    commit: str
    access: Access

    @contextmanager
    def open(self, file: str) -> Iterator[BinaryIO]:
        from huggingface_hub import try_to_load_from_cache

        from vllm_accel.checkpoint.remote import RemoteFile

        caches = (self.access.download_dir, None)
        copies = (try_to_load_from_cache(self.name, file, cache, self.commit) for cache in caches)
        cached = next((Path(copy) for copy in copies if isinstance(copy, str)), None)
        remote = (self.name, file, self.commit, self.access.token)
        with _explained(self.name), cached.open("rb") if cached else RemoteFile(*remote) as stream:
            yield stream


def _on_the_hub(name: str, access: Access) -> Source:
    """List a repository. The client's model_info is not used, since it gives up at a 429."""
    from huggingface_hub import constants
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    from vllm_accel.checkpoint import remote

    revision = f"/revision/{quote(access.revision, safe='')}" if access.revision else ""
    url = f"{constants.ENDPOINT}/api/models/{name}{revision}"
    try:
        with _explained(name):
            validate_repo_id(name)
            with remote.get(url, access.token) as response:
                listing = json.loads(remote.body(response))
            files = frozenset(file["rfilename"] for file in listing.get("siblings") or ())
    except Unreachable:
        if cached := _cached(name, access):
            return cached
        raise
    return Repository(name, files, False, listing.get("sha") or access.revision or "main", access)


def _cached(name: str, access: Access) -> Repository | None:
    """Find a repository in the default cache, and its weights also in --download-dir."""
    from vllm.transformers_utils.repo_utils import try_get_local_file

    config = try_get_local_file(name, CONFIG, access.revision)
    if not isinstance(config, Path):
        return None
    snapshots = [config.parent]
    if access.download_dir:
        snapshots.append(Path(access.download_dir, *config.parent.parts[-3:]))
    folders = [Folder.at(name, path) for path in snapshots if path.is_dir()]
    files = frozenset(file for folder in folders for file in folder.files)
    return Repository(name, files, True, config.parent.name, access)


def _on_modelscope(name: str, access: Access) -> Folder:
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    patterns = None if access.may_download else ["*.json"]
    try:
        folder = maybe_download_from_modelscope(name, access.revision, allow_patterns=patterns)
    except Exception as error:  # ModelScope has errors of its own, and passes on others'.
        raise Unreachable(f"ModelScope did not give {name}: {first_line(error)}") from None
    return Folder.at(name, Path(folder), cache=True)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turn the hub client's errors, which differ between its releases, into Unreachable."""
    from huggingface_hub import constants, errors

    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        causes = {
            errors.GatedRepoError: (
                f"{name} is gated. Accept its terms on its page, then run 'hf auth login'. "
                f"vllm-accel check can also make do with a copy of its {CONFIG}."
            ),
            errors.RepositoryNotFoundError: (
                f"{name} is neither a folder nor a repository that the hub shows you. "
                "Check the name; for a private one, run 'hf auth login'."
            ),
            errors.RevisionNotFoundError: f"{name} has no such revision.",
            errors.HFValidationError: f"{name!r} is neither a folder nor a repository's name.",
            errors.OfflineModeIsEnabled: f"{name} is not in the cache, and HF_HUB_OFFLINE is set.",
            errors.HfHubHTTPError: f"The hub did not give {name}: {first_line(error)}",
        }
        if getattr(getattr(error, "response", None), "status_code", None) == 429:
            raise Unreachable(
                f"The hub is limiting requests, and did not give {name}. "
                "Try again later, or run 'hf auth login'."
            ) from None
        chain = (error, error.__cause__)
        known = (why for kind, why in causes.items() if any(isinstance(e, kind) for e in chain))
        no_network = (
            f"{name} is not in the cache, and {constants.ENDPOINT} does not answer "
            f"({type(error).__name__}). Check the network, or name a folder."
        )
        raise Unreachable(next(known, no_network)) from None
