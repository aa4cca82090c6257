"""Writing safetensors files on several threads."""

import hashlib
import threading

import pytest
import torch
from safetensors.torch import save, save_file

from onsave.checkpoints.formats import writer
from onsave.checkpoints.formats.lazy_tensor import LazyTensor, from_function
from onsave.checkpoints.formats.safetensors import read_weights


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "_PART_SIZE", 1000)
    monkeypatch.setattr(writer, "_SLICE_ELEMENTS", 333)


@pytest.mark.parametrize("hashes", [False, True])
@pytest.mark.parametrize("threads", [1, 5])
def test_the_bytes_are_those_of_the_safetensors_library(tmp_path, small_parts, monkeypatch, hashes, threads):
    monkeypatch.setattr(writer, "thread_count", lambda: threads)
    state = {"a": torch.rand(70, 51), "b": torch.zeros(0, 3), "c": torch.tensor(2.0), "d": torch.rand(900)}
    save_file(state, tmp_path / "model.safetensors")
    weights, torch_threads = read_weights(tmp_path), torch.get_num_threads()
    files = {"same": weights, "cast": {name: tensor.cast("BF16") for name, tensor in weights.items()}}

    digests = writer.write_files(tmp_path, files, {}, hashes)

    cast = {name: tensor.bfloat16() for name, tensor in state.items()}
    expected = {"same": save(state, {"format": "pt"}), "cast": save(cast, {"format": "pt"})}
    assert {name: (tmp_path / name).read_bytes() for name in files} == expected
    assert digests == {name: hashlib.sha256(content).hexdigest() for name, content in expected.items() if hashes}
    assert torch.get_num_threads() == torch_threads


@pytest.mark.parametrize("hashes", [False, True], ids=["parts of one file", "files with hashes"])
def test_two_threads_work_at_once(tmp_path, small_parts, hashes):
    both = threading.Barrier(2, timeout=60)

    def read(start, end):
        both.wait()
        yield memoryview(bytes(end - start))

    tensor = LazyTensor("F32", (333,), read)
    files = {"one": {"a": tensor}, "two": {"b": tensor}} if hashes else {"one": {"a": tensor, "b": tensor}}
    writer.write_files(tmp_path, files, {}, hashes)

    assert not both.broken


def test_tensors_that_are_loaded_whole_are_written_one_at_a_time(tmp_path, small_parts):
    threads = []

    def compute():
        threads.append(threading.current_thread())
        return torch.ones(100_000)

    tensor = from_function("F32", (100_000,), compute).part(0, (100_000,)).cast("BF16")
    writer.write_files(tmp_path, {f"file-{number}": {"a": tensor} for number in range(8)}, {}, False)

    assert threads == [threads[0]] * 8


def test_an_error_stops_the_other_threads(tmp_path):
    def endless(start, end):
        while True:
            yield memoryview(b"")

    def failing(start, end):
        raise OSError("the disk is full")

    files = {read.__name__: {"a": LazyTensor("U8", (1,), read)} for read in (endless, failing)}
    with pytest.raises(OSError, match="the disk is full"):
        writer.write_files(tmp_path, files, {}, False)
