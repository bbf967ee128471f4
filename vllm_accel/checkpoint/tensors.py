"""The names, types and shapes of a checkpoint's tensors, from the headers of its files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from vllm_accel.checkpoint import formats
from vllm_accel.checkpoint.errors import CheckpointError, NoWeights, Uninspectable, shown
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.json_files import MAX_TABLE_BYTES, read_object
from vllm_accel.checkpoint.sources import Folder, Source
from vllm_accel.patching import probes

INDEX = "model.safetensors.index.json"
# In the order in which vLLM's loader tries them.
PATTERNS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
READERS = 8


def read_headers(source: Source) -> dict[str, TensorInfo]:
    """Describe every tensor that vLLM would load. Raises CheckpointError."""
    files, gone = weight_files(source)
    if gone:
        raise lacking(source, gone)
    return dict(in_files(source, files))


def in_files(source: Source, files: list[str]) -> list[tuple[str, TensorInfo]]:
    """List the tensors of these files. Two files may hold the same name."""
    if files[0].endswith(".safetensors"):
        with ThreadPoolExecutor(READERS) as pool:
            headers = list(pool.map(lambda file: formats.safetensors_header(source, file), files))
    else:
        headers = [formats.pickle_header(source, file) for file in files]
    return [entry for header in headers for entry in header.items()]


def names(source: Source) -> list[str]:
    """List the names of all tensors. With an index, no other file is opened."""
    files, _ = weight_files(source)
    if INDEX in source.files and set((index := _index(source)).values()) >= set(files):
        return list(index)
    return [name for name, _ in in_files(source, files)]


def find(source: Source, endings: tuple[str, ...]) -> TensorInfo | None:
    """Find the tensor with the shortest such name. With an index, only its file is opened."""

    def shortest(names: Iterable[str]) -> str:
        return min((name for name in names if name.endswith(endings)), key=len, default="")

    files, _ = weight_files(source)
    if INDEX in source.files and (file := (index := _index(source)).get(shortest(index))) in files:
        files = [file]
    headers = dict(in_files(source, files))
    return headers.get(shortest(headers))


def weight_files(source: Source) -> tuple[list[str], list[str]]:
    """List the files that vLLM would load (at least one), and those that only the index has."""
    # vLLM's glob passes over hidden files, such as the ._ twins that macOS leaves.
    present = [file for file in sorted(source.files) if "/" not in file and file[0] != "."]
    matches = (
        [file for file in present if fnmatch(file, pattern) and not file.endswith(TRAINING_STATE)]
        for pattern in PATTERNS
    )
    files, gone = next(filter(None, matches), []), []
    indexed = not files or (fnmatch(files[0], PATTERNS[1]) and not fnmatch(files[0], PATTERNS[0]))
    if INDEX in source.files and indexed:
        listed = set(_index(source).values())
        if any("/" in file for file in listed):
            raise Uninspectable(f"{source.where(INDEX)} keeps the weights in subfolders.")
        kept, missing = sorted(listed & source.files), sorted(listed - source.files)
        if missing and source.cache:
            files = []
        elif kept:
            files, gone = kept, missing
        elif files and missing and isinstance(source, Folder):  # A hub's index may stay unfetched.
            raise lacking(source, missing)
    if files:
        return files, gone
    if source.cache:
        raise Uninspectable(f"The weights of {source.name} have not been downloaded yet.")
    raise NoWeights(f"{source.name} holds no weights (no .safetensors or .bin file).")


def lacking(source: Source, gone: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{source.name} lacks {shown(gone[0])}, which {INDEX} lists. "
        "Download it again, or remove the index if it is stale."
    )


def vllm_needs_every_listed_file() -> bool:
    """Say whether vLLM refuses an index that lists a missing file. Earlier releases do not."""
    from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

    return "FileNotFoundError" in probes.names_used(filter_duplicate_safetensors_files)


def _index(source: Source) -> dict[str, str]:
    files = read_object(source, INDEX, MAX_TABLE_BYTES).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{source.where(INDEX)} has no weight_map of file names.")
    return files
