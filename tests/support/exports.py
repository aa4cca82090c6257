"""Checkpoints to export, and the comparison with what `save_pretrained` writes."""

import json
import os
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from onsave.export.template import write_template


class MakesAFolder:
    """Unpickling this makes a folder, which shows that a reader ran pickled code."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    assert files, f"no weights in {folder}"
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


def assert_same_weights(folder, reference):
    """Names, dtypes and values, bit for bit."""
    torch.testing.assert_close(tensors_in(folder), tensors_in(reference), rtol=0, atol=0)


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def save_shards(checkpoint, state):
    """A sharded checkpoint as the Trainer lays it out, written by one process."""
    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(checkpoint / "pytorch_model_fsdp_0")
        dcp.state_dict_saver._save_state_dict({"model": state}, writer, no_dist=True)  # public since torch 2.7
    return checkpoint


def sharded_run(root, model, processing_class=None):
    """Write a run's checkpoint and template, and `save_pretrained`'s folder. Return the three folders."""
    write_template(template := root / "run/_onsave/template", model, processing_class)
    checkpoint = save_shards(root / "run/checkpoint-1", model.state_dict())
    model.save_pretrained(root / "reference")
    return checkpoint, template, root / "reference"


def trained(model, seed=0):
    """The model, with other values in all its trainable parameters."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter.dtype)
    return model
