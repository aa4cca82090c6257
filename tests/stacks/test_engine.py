"""The engine on transformers, with the libraries of this environment."""

import pytest

from tests.support import tiny
from tests.support.architectures import MODELS, assert_engine_computes, build, lora, train
from tests.support.engines import saved

pytestmark = pytest.mark.stacks

NAMES = [f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Gemma2", "Gemma3", "Mamba")]
NAMES += ["GPT2LMHeadModel", "T5ForConditionalGeneration"]


@pytest.mark.parametrize("name", NAMES)
def test_a_full_model(tmp_path, name):
    model = build(name, **MODELS[name])
    assert_engine_computes(model, saved(model, tmp_path / "model"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "rows"), [("dense", 48), ("vlm", None)])
def test_an_adapter(tmp_path, kind, rows):
    (stored := tiny.model(kind, initializer_range=0.3)).save_pretrained(base := tmp_path / "base")
    model = train(base, type(stored).__name__, lora(), rows)
    assert_engine_computes(model, saved(model, tmp_path / "adapter", base=base))
