"""How each harness is configured, and how its results are read. Nothing here needs a GPU or runs a model."""

import json
import subprocess
from pathlib import Path

import pytest

from onsave.benchmarks.harnesses import HARNESSES
from onsave.benchmarks.harnesses.harness import Evaluation
from onsave.benchmarks.job import GpuLayout
from onsave.benchmarks.revision import Revision
from onsave.benchmarks.run_harness import command_for, flatten_scores
from tests.support.benchmarks import resolved

SAMPLED = {"name": "gsm8k", "generation": {"temperature": 0.5, "stop": "Q:"}}


def evaluation(entry, backend="hf", layout=(2, 4), context=131072, **keys):
    return Evaluation(
        benchmark=resolved(entry, **keys)[0],
        revision=Revision("acme/model", "c0ffee", 1, {"context_length": context, "chat_template": True}),
        backend=backend,
        layout=GpuLayout(*layout),
        has_gpus=True,
        output=Path("out"),
    )


def config(*arguments, **keys):
    built = evaluation(*arguments, **keys)
    return HARNESSES[built.benchmark.harness].config(built)


def scores(harness, tasks, results):
    (benchmark,) = resolved({"name": "b", "harness": harness, "tasks": tasks})
    return flatten_scores(HARNESSES[harness].scores(benchmark, {"results": results}))


def test_lm_eval_accepts_its_vllm_settings():
    from lm_eval.config.evaluate_config import EvaluatorConfig

    built = EvaluatorConfig(**config(SAMPLED, "vllm"))
    assert (built.model, built.apply_chat_template) == ("vllm", True)
    assert built.gen_kwargs == {"max_gen_toks": 1024, "temperature": 0.5, "do_sample": True, "until": ["Q:"]}
    assert built.model_args == {
        "pretrained": "acme/model",
        "revision": "c0ffee",
        "tokenizer_revision": "c0ffee",
        "tensor_parallel_size": 2,
        "data_parallel_size": 4,
        "max_model_len": 9216,
    }


@pytest.mark.slow
def test_lighteval_accepts_its_vllm_settings(lighteval):
    code = (
        "import json, sys; from lighteval.models.vllm.vllm_model import VLLMModelConfig\n"
        "print(VLLMModelConfig(**json.load(sys.stdin)['model_parameters']).model_dump_json())"
    )
    given = json.dumps(config("aime24", "vllm", system_prompt="a, b"))
    built = json.loads(subprocess.check_output([lighteval, "-c", code], input=given, text=True).splitlines()[-1])
    assert (built["revision"], built["system_prompt"], built["trust_remote_code"]) == ("c0ffee", "a, b", False)
    assert (built["tensor_parallel_size"], built["data_parallel_size"], built["max_model_length"]) == (2, 4, 40960)
    assert built["generation_parameters"]["max_new_tokens"] == 32768


def test_an_answer_leaves_room_for_the_prompt():
    parameters = config("aime24", "vllm", context=4096)["model_parameters"]
    assert (parameters["max_model_length"], parameters["generation_parameters"]["max_new_tokens"]) == (4096, 3072)


def test_lighteval_on_hf_is_not_given_the_setting_that_truncates_prompts():
    assert config("aime24")["model_parameters"]["generation_parameters"] == {"temperature": 0.6, "top_p": 0.95}


@pytest.mark.parametrize("name", ["gsm8k", "aime24"])
def test_remote_code_is_trusted_only_when_the_user_said_so(name):
    assert "trust_remote_code" not in json.dumps(config(name))
    assert '"trust_remote_code": true' in json.dumps(config(name, trust_remote_code=True))


@pytest.mark.parametrize(
    ("name", "backend", "layout", "words"),
    [
        ("gsm8k", "hf", (2, 1), "-m lm_eval run --config c.yaml"),
        (
            "gsm8k",
            "hf",
            (2, 4),
            "-m torch.distributed.run --standalone --nproc-per-node=4 -m lm_eval run --config c.yaml",
        ),
        ("gpqa", "vllm", (2, 4), "-m lighteval vllm c.yaml gpqa:diamond|0 --output-dir out"),
    ],
)
def test_copies_on_the_hf_back_end_are_processes(name, backend, layout, words):
    assert command_for(evaluation(name, backend, layout), Path("c.yaml"))[1:] == words.split()


def test_lm_eval_metrics_are_named_by_their_filters():
    row = {"alias": "t", "sample_len": 9, "em,strict": 0.1, "em_stderr,strict": 0.01, "em,loose": 0.2}
    row["em_stderr,loose"] = "N/A"
    assert scores("lm-eval", ["t"], {"t": row}) == {"em": 0.1, "em_stderr": 0.01, "em.loose": 0.2}


def test_a_group_replaces_its_members_only_if_it_has_a_score():
    members = {"a": {"acc,none": 1}, "b": {"acc,none": 0}}
    assert scores("lm-eval", ["g"], {"g": {"acc,none": 0.5}, **members}) == {"acc": 0.5}
    assert scores("lm-eval", ["g"], {"g": {"alias": "g"}, **members}) == {"a/acc": 1, "b/acc": 0}
    members = {"g:a|0": {"acc": 1}, "g:b|0": {"acc": 0}, "g:_average|0": {"acc": 0.5}, "all": {"acc": 0.5}}
    assert scores("lighteval", ["g"], members) == {"acc": 0.5}
    assert scores("lighteval", ["g:a", "g:b"], members) == {"g:a/acc": 1, "g:b/acc": 0}


def test_one_lighteval_task_at_two_few_shot_counts_keeps_both():
    results = {"t|0": {"acc": 0}, "t|5": {"acc": 1}}
    assert scores("lighteval", ["t|0", "t|5"], results) == {"t|0/acc": 0, "t|5/acc": 1}
