"""Reading the header of a safetensors file, whole or truncated."""

import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from onsave.base.errors import OnsaveError
from onsave.checkpoints.formats.safetensors import read_header


def test_the_header_gives_type_shape_and_bytes(tmp_path):
    save_file({"w": torch.tensor([[1, 2, 3]], dtype=torch.uint8)}, path := tmp_path / "model.safetensors")

    info = read_header(path)["w"]

    assert (info.dtype, info.shape, path.read_bytes()[info.start : info.end]) == ("U8", (1, 3), b"\1\2\3")


@settings(max_examples=60)
@given(data=st.data())
def test_safetensors_cut_anywhere_are_refused_by_name(tmp_path_factory, data):
    save_file({"a": torch.ones(4), "b": torch.ones(2)}, path := tmp_path_factory.getbasetemp() / "cut.safetensors")
    os.truncate(path, data.draw(st.integers(0, path.stat().st_size - 1)))

    with pytest.raises(OnsaveError, match=r"cut\.safetensors"):
        read_header(path)
