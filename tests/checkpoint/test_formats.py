import errno
import io
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from vllm_accel.checkpoint import CheckpointError, Unreachable
from vllm_accel.checkpoint.formats import read_values
from vllm_accel.checkpoint.sources import Folder
from vllm_accel.checkpoint.tensors import read_headers

pytestmark = pytest.mark.every_line


def test_sizes_and_offsets_are_those_of_the_file(tmp_path):
    kinds = (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.uint8)
    tensors = {str(kind): torch.arange(6).reshape(2, 3).to(kind) for kind in kinds}
    tensors |= {"map": torch.arange(5).short(), "none": torch.ones(0, 3), "one": torch.ones(())}
    save_file(tensors, file := tmp_path / "model.safetensors", {"format": "pt"})
    source = Folder.at("draft", tmp_path)
    found = read_headers(source)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        stored = file.read_bytes()[found[name].offset :][: found[name].size]
        assert stored == bytes(tensor.flatten().view(torch.uint8).tolist())
        assert found[name].shape == tensor.shape
    assert read_values(source, found["map"]) == (0, 1, 2, 3, 4)


def test_a_shape_that_belies_its_data_is_refused_as_vllm_would(tmp_path):
    save_file({"a\n": torch.ones(4)}, file := tmp_path / "model.safetensors")
    file.write_bytes(file.read_bytes().replace(b"[4]", b"[5]"))
    with pytest.raises(CheckpointError, match=r"^draft/model.safetensors .* Download it again.$"):
        read_headers(Folder.at("draft", tmp_path))


def test_a_disk_that_fails_is_not_taken_for_a_damaged_file(tmp_path, monkeypatch):
    class BadEnd(io.FileIO):
        def read(self, size=-1):
            if self.tell() > 0:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    torch.save({"a": torch.ones(4)}, file := tmp_path / "pytorch_model.bin")
    source = Folder.at("draft", tmp_path)
    with BadEnd(file) as stream, monkeypatch.context() as patch:
        patch.setattr(type(file), "open", lambda *_: nullcontext(stream))
        with pytest.raises(Unreachable, match="cannot be read: Input/output error"):
            read_headers(source)
