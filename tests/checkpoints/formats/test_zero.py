"""Reading ZeRO checkpoints without DeepSpeed, compared with DeepSpeed's own reader."""

import pytest
import torch

from onsave.base.errors import OnsaveError
from onsave.checkpoints.formats.zero import read_weights
from onsave.export.model import export
from tests.support import ranks, tiny
from tests.support.deepspeed_cpu import deepspeed_on_cpu, require_deepspeed, zero
from tests.support.exports import MakesAFolder


def train_partly_frozen(root):
    deepspeed_on_cpu()
    for stage in (1, 3):
        options = {"sub_group_size": 500} if stage == 3 else {}
        trainer = tiny.trainer(root / f"stage{stage}", "tied", max_steps=2, **zero(stage, **options))
        trainer.model.model.layers[0].requires_grad_(False)
        trainer.model.register_buffer("counter", torch.arange(3))
        trainer.train()


def merge_with_deepspeed(checkpoint):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return get_fp32_state_dict_from_zero_checkpoint(checkpoint)


@pytest.mark.slow
def test_partitions_are_read_as_deepspeed_reads_them(tmp_path):
    require_deepspeed()
    ranks.run(train_partly_frozen, tmp_path, world=2)
    (tmp_path / "stage1/checkpoint-2/model.safetensors").unlink()

    for stage in ("stage1", "stage3"):
        checkpoint = tmp_path / stage / "checkpoint-2"
        read = {name: weight.to_torch() for name, weight in read_weights(checkpoint).items()}
        expected = merge_with_deepspeed(checkpoint)
        torch.testing.assert_close({name: read[name] for name in expected}, dict(expected), rtol=0, atol=0)
        assert set(read) == {*tiny.model("tied").state_dict(), "counter"}

    for path in sorted(checkpoint.glob("global_step2/*.pt")):
        content = path.read_bytes()
        for damage in (lambda: path.write_bytes(content[: len(content) // 2]), path.unlink):  # noqa: B023
            damage()
            with pytest.raises(OnsaveError, match=path.name):
                export(checkpoint, tmp_path / "dest")
        path.write_bytes(content)


def test_no_pickle_is_run(tmp_path):
    (tmp_path / "global_step1").mkdir()
    state = {"module": {"w": torch.ones(2)}, "client_state": MakesAFolder(tmp_path / "ran")}
    torch.save(state, tmp_path / "global_step1/mp_rank_00_model_states.pt")

    assert read_weights(tmp_path)["w"].to_torch().tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()
