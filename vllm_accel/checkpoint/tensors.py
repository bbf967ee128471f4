"""The names, types and shapes of a checkpoint's tensors, from the headers of its files."""

from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from vllm_accel.checkpoint import formats
from vllm_accel.checkpoint.errors import CheckpointError, NoWeights, Uninspectable, shown
from vllm_accel.checkpoint.formats import TensorInfo
from vllm_accel.checkpoint.json_files import MAX_TABLE_BYTES, read_object
from vllm_accel.checkpoint.sources import Source

INDEX = "model.safetensors.index.json"
# In the order in which vLLM's loader tries them.
PATTERNS = ("consolidated*.safetensors", "*.safetensors", "*.bin", "*.pt")
TRAINING_STATE = ("training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt")
READERS = 8


def read_headers(source: Source) -> dict[str, TensorInfo]:
    """Raises CheckpointError."""
    files = weight_files(source)
    if files[0].endswith(".safetensors"):
        with ThreadPoolExecutor(READERS) as pool:
            headers = list(pool.map(lambda file: formats.safetensors_header(source, file), files))
    else:
        headers = [formats.pickle_header(source, file) for file in files]
    return {name: tensor for header in headers for name, tensor in header.items()}


def weight_files(source: Source) -> list[str]:
    """Those that vLLM would load, and at least one."""
    present = [file for file in sorted(source.files) if "/" not in file]
    matches = (
        [file for file in present if fnmatch(file, pattern) and not file.endswith(TRAINING_STATE)]
        for pattern in PATTERNS
    )
    files = next(filter(None, matches), [])
    if INDEX in source.files and not any(fnmatch(file, PATTERNS[0]) for file in files):
        listed = _listed_in_index(source)
        if any("/" in file for file in listed):
            raise Uninspectable(f"{source.where(INDEX)} keeps the weights in subfolders.")
        missing = sorted(listed - source.files)
        if not missing:
            files = sorted(listed) or files
        elif source.cache:
            files = []
        elif len(missing) < len(listed):
            raise CheckpointError(
                f"{source.name} lacks {shown(missing[0])}, which {INDEX} lists. Download it again."
            )
    if files:
        return files
    if source.cache:
        raise Uninspectable(f"The weights of {source.name} have not been downloaded yet.")
    raise NoWeights(f"{source.name} holds no weights (no .safetensors or .bin file).")


def _listed_in_index(source: Source) -> set[str]:
    files = read_object(source, INDEX, MAX_TABLE_BYTES).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{source.where(INDEX)} has no weight_map of file names.")
    return set(files.values())
