"""Models of many kinds, with a template and with only a config, against `save_pretrained`."""

import peft
import pytest
import torch
import transformers

from onsave.base.files import files_in
from onsave.checkpoints.layout import AVERAGED_WEIGHTS
from onsave.checkpoints.pin import prepare_rewrite
from onsave.export.mapping import read_mapping
from onsave.export.model import export
from onsave.export.template import loaded_dtypes, write_template
from tests.support import ranks, tiny
from tests.support.exports import assert_same_weights, config_in, save_shards, sharded_run, tensors_in
from tests.support.model_setups import WithValueHead

pytestmark = pytest.mark.slow

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
CLIP = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **TEXT}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
QWEN_EXPERTS = {"num_experts": 3, "moe_intermediate_size": 4, "num_experts_per_tok": 2, "head_dim": 8}
ARCHITECTURES = {
    "MixtralForCausalLM": {**TEXT, "num_local_experts": 12},  # renamed and split
    "LlavaForConditionalGeneration": {"text_config": {"model_type": "llama", **TEXT}, "vision_config": CLIP},
    "Qwen3VLMoeForConditionalGeneration": {"text_config": TEXT | QWEN_EXPERTS, "vision_config": QWEN_VISION},
    "T5ForConditionalGeneration": {"vocab_size": 40, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1},  # 4 tied
    "NomicBertModel": TEXT,  # three tensors are joined into one
    "LlamaForSequenceClassification": TEXT,
    "FalconH1ForCausalLM": {
        **TEXT,
        "mamba_d_ssm": 16,
        "mamba_n_heads": 2,
        "mamba_d_state": 4,
    },  # infinity in its config
    "ResNetForImageClassification": {"depths": [1], "hidden_sizes": [8], "embedding_size": 4},  # scalar buffers
}


def build(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**ARCHITECTURES[name]))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_any_architecture(tmp_path, name):
    model = build(name)
    model.config.save_pretrained(tmp_path / "bare")  # names no class and no dtype
    checkpoint, template, reference = sharded_run(tmp_path, model)

    for base in (template, tmp_path / "bare"):
        export(checkpoint, dest := tmp_path / f"from-{base.name}", base=base)
        assert_same_weights(dest, reference)
        assert config_in(dest)["architectures"] == [name]


def test_the_architectures_above_cover_sliced_and_computed_tensors(tmp_path):
    def starts(name):
        write_template(tmp_path / name, build(name), None)
        return [output.start for output in read_mapping(tmp_path / name).outputs.values()]

    assert None not in starts("MixtralForCausalLM")
    assert None in starts("NomicBertModel")


@pytest.mark.parametrize("original_format", [True, False])
def test_a_loaded_model_is_saved_in_the_format_it_was_loaded_from(tmp_path, original_format):
    tiny.model("moe").save_pretrained(tmp_path / "start", save_original_format=original_format)
    checkpoint, template, reference = sharded_run(
        tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    )

    export(checkpoint, tmp_path / "dest", base=template)

    assert_same_weights(tmp_path / "dest", reference)


def test_float32_modules_are_not_cast(tmp_path):
    checkpoint, template, reference = sharded_run(tmp_path, build("T5ForConditionalGeneration"))
    half = transformers.T5ForConditionalGeneration.from_pretrained(reference, dtype=torch.float16)
    half.save_pretrained(tmp_path / "half")

    export(checkpoint, tmp_path / "asked", base=template, dtype="float16")
    export(checkpoint, tmp_path / "by-config", base=tmp_path / "half")

    assert {tensor.dtype for tensor in tensors_in(tmp_path / "half").values()} == {torch.float16, torch.float32}
    assert_same_weights(tmp_path / "asked", tmp_path / "half")
    assert_same_weights(tmp_path / "by-config", tmp_path / "half")


ADAPTERS = {
    "head": peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "dora": peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True),
    "embeddings": peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "ia3": peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_adapters(tmp_path, kind):
    model = peft.get_peft_model(tiny.model(), ADAPTERS[kind])
    live, template, reference = sharded_run(tmp_path, model)
    as_the_trainer_saves = save_shards(tmp_path / "saved", peft.get_peft_model_state_dict(model))

    for checkpoint in (as_the_trainer_saves,) if kind == "prompt" else (as_the_trainer_saves, live):
        export(checkpoint, dest := tmp_path / f"from-{checkpoint.name}", base=template)
        assert_same_weights(dest, reference)
        assert set(files_in(dest)) == {"adapter_config.json", "adapter_model.safetensors", "generation_config.json"}
        assert config_in(dest, "adapter_config.json") == config_in(reference, "adapter_config.json")
    assert config_in(template)["architectures"] == ["LlamaForCausalLM"]


def test_an_adapter_that_transformers_added(tmp_path):
    model = tiny.model()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    checkpoint, template, reference = sharded_run(tmp_path, model)

    export(checkpoint, tmp_path / "dest", base=template)

    assert_same_weights(tmp_path / "dest", reference)


def test_a_named_adapter_moves_to_the_top(tmp_path):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2, target_modules=["q_proj"]), adapter_name="mine")
    model.save_pretrained(tmp_path / "checkpoint")

    export(tmp_path / "checkpoint", tmp_path / "dest")

    assert_same_weights(tmp_path / "dest", tmp_path / "checkpoint/mine")
    assert set(files_in(tmp_path / "dest")) == {"adapter_config.json", "adapter_model.safetensors"}


def test_an_adapter_keeps_the_config_that_training_has_changed(tmp_path):
    model = peft.get_peft_model(tiny.model(), peft.AdaLoraConfig(init_r=2, total_step=9, target_modules=["q_proj"]))
    write_template(tmp_path / "template", model, None)
    pattern = {f"model.layers.{layer}.self_attn.q_proj.lora_E": [True, False] for layer in range(2)}
    model.peft_config["default"].rank_pattern = {f"{name}.default": kept for name, kept in pattern.items()}
    model.save_pretrained(tmp_path / "checkpoint")

    export(tmp_path / "checkpoint", tmp_path / "dest", base=tmp_path / "template")

    assert config_in(tmp_path / "dest", "adapter_config.json")["rank_pattern"] == pattern


def test_a_head_that_differs_from_the_embeddings_only_in_its_last_row_is_kept(tmp_path):
    model = tiny.model("tied", vocab_size=20_000)
    model.config.save_pretrained(tmp_path / "base")
    state = {name: value.clone() for name, value in model.state_dict().items()}
    state["lm_head.weight"][-1] += 1

    export(save_shards(tmp_path / "checkpoint", state), tmp_path / "dest", base=tmp_path / "base")

    torch.testing.assert_close(tensors_in(tmp_path / "dest"), state, rtol=0, atol=0)


def test_a_subclass_is_published_under_the_name_that_loaders_know(tmp_path):
    checkpoint, template, _ = sharded_run(tmp_path, WithValueHead(tiny.model().config))

    export(checkpoint, tmp_path / "dest", base=template)

    assert config_in(tmp_path / "dest")["architectures"] == ["LlamaForCausalLM"]


def test_a_step_that_is_saved_again_loses_its_old_averaged_weights(tmp_path):
    tiny.save_model(tmp_path / "checkpoint" / AVERAGED_WEIGHTS, "tied")
    prepare_rewrite(tmp_path / "checkpoint")

    export(tiny.save_model(tmp_path / "checkpoint"), tmp_path / "dest")

    assert_same_weights(tmp_path / "dest", tmp_path / "checkpoint")


def test_a_module_without_a_config(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    dtypes, expected = loaded_dtypes(model), {name: value.clone() for name, value in model.state_dict().items()}
    write_template(tmp_path / "template", model.float(), None, dtypes)

    export(save_shards(tmp_path / "checkpoint", model.state_dict()), tmp_path / "dest", base=tmp_path / "template")

    assert set(files_in(tmp_path / "dest")) == {"model.safetensors"}
    torch.testing.assert_close(tensors_in(tmp_path / "dest"), expected, rtol=0, atol=0)


def test_wrappers_do_not_change_the_export(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = tiny.model("tied")
    model.save_pretrained(tmp_path / "reference")
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    wrapped = torch.nn.DataParallel(torch.compile(model))
    write_template(tmp_path / "template", wrapped, None)
    checkpoint = save_shards(tmp_path / "checkpoint", dict(wrapped.named_parameters()))

    for base in ("template", "reference"):
        export(checkpoint, tmp_path / f"from-{base}", base=tmp_path / base)
        assert_same_weights(tmp_path / f"from-{base}", tmp_path / "reference")


def test_writing_the_template_changes_neither_model_nor_randomness(tmp_path):
    model = tiny.model("moe", torch.bfloat16)
    dtypes = loaded_dtypes(model)
    model.float()
    config, rng = model.config.to_dict(), torch.get_rng_state()

    write_template(tmp_path / "template", model, tiny.tokenizer(), dtypes)

    assert config_in(tmp_path / "template")["dtype"] == "bfloat16"
    assert model.config.to_dict() == config
    assert {(parameter.dtype, parameter.device.type) for parameter in model.parameters()} == {(torch.float32, "cpu")}
    assert torch.equal(torch.get_rng_state(), rng)


def test_a_processor_with_several_chat_templates(tmp_path):
    processor = transformers.Wav2Vec2BertProcessor(transformers.SeamlessM4TFeatureExtractor(), tiny.tokenizer())
    processor.chat_template = {"default": "a", "tools": "b"}
    checkpoint, template, reference = sharded_run(tmp_path, tiny.model(), processor)
    processor.save_pretrained(reference)

    for source, base in ((checkpoint, template), (checkpoint, reference), (reference, None)):
        export(source, tmp_path / "dest", base=base)
        assert set(files_in(tmp_path / "dest")) == set(files_in(reference))
    assert "additional_chat_templates/tools.jinja" in files_in(reference)


CUSTOM_CODE = {
    "config.json": '{"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}',
    "sizes.py": "WIDTH = 4\n",
    "train.py": "PASSWORD = 'not for the Hub'\n",
    "own.py": """
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from .sizes import WIDTH

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(WIDTH, WIDTH)
        self.post_init()
""",
}


def shard_and_export_custom_code(root):
    from torch.distributed.fsdp import fully_shard

    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(root / "modules")
    torch.distributed.init_process_group("gloo")
    config = transformers.AutoConfig.from_pretrained(root / "code", trust_remote_code=True)
    model = transformers.AutoModel.from_config(config, trust_remote_code=True)
    model.save_pretrained(root / "reference")
    checkpoint = save_shards(root / "checkpoint", model.state_dict())
    write_template(root / "template", fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,))), None)
    for base in ("template", "code"):
        export(checkpoint, root / f"from-{base}", base=root / base)
        assert (
            type(transformers.AutoModel.from_pretrained(root / f"from-{base}", trust_remote_code=True)).__name__
            == "OwnModel"
        )


def test_custom_code_is_exported_and_other_scripts_are_not(tmp_path):
    (tmp_path / "code").mkdir()
    for name, text in CUSTOM_CODE.items():
        (tmp_path / "code" / name).write_text(text)

    ranks.run(shard_and_export_custom_code, tmp_path, world=1)

    for dest in (tmp_path / "from-template", tmp_path / "from-code"):
        assert set(files_in(dest)) == {"config.json", "model.safetensors", "own.py", "sizes.py"}
        assert_same_weights(dest, tmp_path / "reference")
