import pytest
import torch

from onsave.benchmarks.revision import Revision
from onsave.stores.model_facts import describe_hub_model, describe_model
from tests.support import tiny
from tests.support.benchmarks import upload


@pytest.mark.parametrize("kind", ["dense", "tied", "moe"])
def test_a_model_is_described_by_its_own_files(tmp_path, kind):
    model = tiny.model(kind, torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="4kB")
    revision = Revision(str(tmp_path), "", 1, describe_model(tmp_path, None))
    assert (revision.parameters, revision.weight_bytes) == (model.num_parameters(), 2 * model.num_parameters())
    assert (revision.dtype, revision.attention_heads, revision.key_value_heads) == ("bfloat16", 4, 2)
    assert revision.base_model is None
    assert "chat_template" not in revision.facts


@pytest.mark.slow
def test_an_adapter_is_as_large_as_its_base_model(tmp_path, hub):
    base = tiny.save_model(tmp_path / "base")
    adapter = tiny.model("lora")
    adapter.peft_config["default"].base_model_name_or_path = "acme/base"
    upload(hub, "acme/base", base)
    adapter.save_pretrained(tmp_path / "adapter")
    commit = upload(hub, "acme/adapter", tmp_path / "adapter")
    facts = describe_model(tmp_path / "adapter", base)
    assert facts["base_model"] == "acme/base"
    assert facts["parameters"] == pytest.approx(tiny.model().num_parameters(), rel=0.02)
    assert describe_hub_model("acme/adapter", commit) == facts


def test_a_hub_model_is_described_without_its_weights(tmp_path, hub):
    folder = tiny.save_model(tmp_path / "model", "moe")
    commit = upload(hub, "acme/model", folder)
    weights = hub.repos["acme/model"].find(commit).files["model.safetensors"]
    del hub.contents[weights.sha256]
    facts, local = describe_hub_model("acme/model", commit), describe_model(folder, None)
    assert facts == {**local, "parameters": pytest.approx(local["parameters"], rel=0.05)}
    assert facts["chat_template"]
