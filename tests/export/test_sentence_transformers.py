"""A model of sentence-transformers is a list of modules, and a revision needs all of them."""

import datasets
import pytest
import torch
import transformers

import onsave
from onsave.base.errors import BadInput
from onsave.base.files import files_in
from onsave.checks.model import Training, check_model
from onsave.export.model import export, source_files
from tests.support import tiny

pytestmark = pytest.mark.slow
TEXTS = ["a b c d", "e f"]


@pytest.fixture
def library():
    import sentence_transformers  # not at the top: the import takes seconds

    return sentence_transformers


@pytest.fixture
def modules(library, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=40, **sizes)).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    kinds = library.sentence_transformer.modules
    return [kinds.Transformer(str(tmp_path / "base")), kinds.Pooling(8, "cls"), kinds.Dense(8, 4)]


def test_the_revision_gives_the_trained_embeddings(library, modules, out):
    model = library.SentenceTransformer(modules=modules, device="cpu")
    options = {"max_steps": 2, "learning_rate": 0.1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    trainer = library.SentenceTransformerTrainer(
        model=model,
        args=library.SentenceTransformerTrainingArguments(str(out), **options),
        train_dataset=datasets.Dataset.from_dict({"question": TEXTS, "answer": TEXTS[::-1]}),
        loss=library.sentence_transformer.losses.MultipleNegativesRankingLoss(model),
    )
    manager = onsave.attach(trainer, ["push_to_hub_revision"], scheduler="local")
    trainer.train()
    manager.wait()

    revision = library.SentenceTransformer(str(out / "_onsave/revisions/main-step-000000002"), device="cpu")
    torch.testing.assert_close(revision.encode(TEXTS), model.encode(TEXTS))


def test_a_router_has_its_weights_in_folders_only(library, modules, tmp_path):
    router = library.sentence_transformer.modules.Router.for_query_document(modules[:2], modules)
    model = library.SentenceTransformer(modules=[router], device="cpu")
    model.save(str(tmp_path / "checkpoint"), create_model_card=False)
    saved = sorted(files_in(tmp_path / "checkpoint"))
    (next((tmp_path / "checkpoint").glob("*_Dense")) / "training_args.bin").touch()

    export(tmp_path / "checkpoint", tmp_path / "dest")

    assert sorted(files_in(tmp_path / "dest")) == source_files(tmp_path / "checkpoint") == saved
    torch.testing.assert_close(library.SentenceTransformer(str(tmp_path / "dest")).encode(TEXTS), model.encode(TEXTS))


def test_a_run_that_would_save_only_the_state_dict_is_refused(library, modules):
    with pytest.raises(BadInput, match="would not hold the modules"):
        check_model(library.SentenceTransformer(modules=modules, device="cpu"), None, Training())
