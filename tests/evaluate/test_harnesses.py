"""How each harness is configured, and how its results are read. Nothing here needs a GPU or runs a model."""

import json
from pathlib import Path

import pytest

from onsave.benchmarks.job import GpuLayout
from onsave.benchmarks.revision import Revision
from onsave.evaluate.harnesses.harness import Evaluation
from onsave.evaluate.harnesses.registry import HARNESSES
from onsave.evaluate.run_harness import command_for, flatten_scores, named_answers
from tests.support.benchmarks import resolved

SAMPLED = {"name": "gsm8k", "generation": {"temperature": 0.5, "stop": "Q:"}}


def evaluation(entry, is_served=False, layout=(2, 4), context=131072, **keys):
    return Evaluation(
        benchmark=resolved(entry, **keys)[0],
        revision=Revision("model", "", 1, {"context_length": context, "chat_template": True}),
        is_served=is_served,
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


def test_lm_eval_accepts_its_settings():
    from lm_eval.config.evaluate_config import EvaluatorConfig

    built = EvaluatorConfig(**config(SAMPLED))
    assert (built.model, built.apply_chat_template) == ("hf", True)
    assert built.gen_kwargs == {"max_gen_toks": 1024, "temperature": 0.5, "do_sample": True, "until": ["Q:"]}
    assert built.model_args == {"pretrained": "model", "parallelize": True}


def test_an_answer_leaves_room_for_the_prompt():
    built = evaluation("aime24", context=4096)
    assert (built.vllm_max_length, built.generation["max_new_tokens"]) == (4096, 3072)


@pytest.mark.parametrize("name", ["gsm8k", "aime24"])
def test_remote_code_is_trusted_only_when_the_user_said_so(name):
    assert "trust_remote_code" not in json.dumps(config(name))
    assert '"trust_remote_code": true' in json.dumps(config(name, trust_remote_code=True))


@pytest.mark.parametrize(
    ("is_served", "layout", "launcher"),
    [
        (False, (2, 1), ""),
        (False, (2, 4), "-m torch.distributed.run --standalone --nproc-per-node=4"),
        (True, (2, 4), ""),
    ],
)
def test_copies_on_the_hf_back_end_are_processes(is_served, layout, launcher):
    assert command_for(evaluation("gsm8k", is_served, layout))[1:-2] == launcher.split()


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


def test_the_answers_of_a_lighteval_group_count_for_the_group(tmp_path):
    results = {"g:a|0": {"acc": 1}, "g:b|0": {"acc": 0}, "g:_average|0": {"acc": 0.5}, "t|0": {"acc": 1}}
    (benchmark,) = resolved({"name": "b", "harness": "lighteval", "tasks": ["g", "t"]})
    lines = [json.dumps({"id": 7, "task": task, "scores": results[task]}) for task in ("g:a|0", "g:b|0", "t|0")]
    (file := tmp_path / "items.jsonl").write_text("\n".join(lines))
    answers = named_answers([file], lambda: HARNESSES["lighteval"].sources(benchmark, {"results": results}))
    assert {answer["id"]: answer["scores"] for answer in answers} == {
        "g:a|0/7": {"g/acc": 1},
        "g:b|0/7": {"g/acc": 0},
        "t|0/7": {"t/acc": 1},
    }


def test_one_lighteval_task_at_two_few_shot_counts_keeps_both():
    results = {"t|0": {"acc": 0}, "t|5": {"acc": 1}}
    assert scores("lighteval", ["t|0", "t|5"], results) == {"t|0/acc": 0, "t|5/acc": 1}
