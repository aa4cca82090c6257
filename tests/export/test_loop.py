"""What a CheckpointManager saves in a loop without a Trainer, exported with and without the template."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import onsave
from onsave.export.template import write_template
from tests.support import ranks, tiny
from tests.support.exports import assert_same_weights

pytestmark = pytest.mark.slow

CASES = [("fsdp2", "moe"), ("fsdp2", "lora"), ("fsdp2", "module"), ("fsdp1", "tied"), ("fsdp1", "module")]


def save_sharded(root):
    torch.distributed.init_process_group("gloo")
    for sharding, kind in CASES:
        folder = root / f"{sharding}-{kind}"
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.BatchNorm1d(1))  # fewer rows than ranks
        model = module if kind == "module" else tiny.model(kind)
        reference = copy.deepcopy(model)
        if sharding == "fsdp2":
            fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        else:
            model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=False)
        with onsave.CheckpointManager(folder, model=model) as manager:
            manager.save(1)
        if torch.distributed.get_rank():
            continue
        write_template(folder / "template", model, None)
        if kind == "module":
            (folder / "reference").mkdir()
            save_file(reference.state_dict(), folder / "reference/model.safetensors")
        else:
            reference.save_pretrained(folder / "reference")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    ranks.run(save_sharded, root := tmp_path_factory.mktemp("loops"), world=2)
    return root


@pytest.mark.parametrize(("sharding", "kind"), CASES)
@pytest.mark.parametrize("with_template", [True, False])
def test_a_checkpoint_from_a_loop(cli, root, tmp_path, sharding, kind, with_template):
    folder = root / f"{sharding}-{kind}"
    base = ["--base", folder / "template"] if with_template else []

    status, _, err = cli("export", folder / "checkpoint-1", tmp_path, *base)

    assert status == 0, err
    assert_same_weights(tmp_path, folder / "reference")
