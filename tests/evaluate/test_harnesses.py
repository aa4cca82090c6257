"""How each harness is configured, and how its results are read. Nothing here needs a GPU or runs a model."""

import json
from pathlib import Path

import pytest

from onsave.base.errors import BadInput
from onsave.benchmarks.job import for_trial
from onsave.benchmarks.revision import Revision
from onsave.evaluate.client.options import ClientOptions
from onsave.evaluate.harnesses.harness import Evaluation
from onsave.evaluate.harnesses.registry import HARNESSES
from onsave.evaluate.run_harness import flatten_scores, named_answers
from onsave.settings.benchmarks import BenchmarkSettings
from onsave.settings.types import STORED
from tests.support.benchmarks import problems, resolved

SAMPLED = {"name": "gsm8k", "generation": {"temperature": 0.5, "stop": "Q:"}}


def evaluation(benchmark):
    return Evaluation(benchmark=benchmark, revision=Revision("model", "", 1, {"chat_template": True}), output=Path())


def config(entry, **keys):
    (benchmark,) = resolved(entry, **keys)
    return HARNESSES[benchmark.harness].config(evaluation(benchmark))


def client_options(benchmark):
    return HARNESSES[benchmark.harness].client_options(evaluation(benchmark))


def scores(harness, tasks, results):
    (benchmark,) = resolved({"name": "b", "harness": harness, "tasks": tasks})
    return flatten_scores(HARNESSES[harness].scores(benchmark, {"results": results}))


def test_lm_eval_accepts_its_settings():
    from lm_eval.config.evaluate_config import EvaluatorConfig

    built = EvaluatorConfig(**config(SAMPLED))
    assert (built.model, built.apply_chat_template, built.model_args) == ("onsave", True, {"tokenizer": "model"})


def test_lm_evals_model_args_reach_the_client():
    given = {"add_bos_token": True, "prefix_token_id": 3, "think_end_token": "</a>", "enable_thinking": False}
    given |= {"chat_template_args": {"reasoning_effort": "low"}, "seed": 7, "max_gen_toks": 9, "dtype": "float16"}
    assert client_options(*resolved(entry := {**SAMPLED, "model_args": given})) == ClientOptions(
        generation={"max_new_tokens": 1024, "temperature": 0.5, "stop": ["Q:"]},
        seed=7,
        template_args={"reasoning_effort": "low", "enable_thinking": False},
        think_end="</a>",
        add_bos=True,
        prefix_token=3,
    )
    assert config(entry)["model_args"]["max_gen_toks"] == 9


def test_lightevals_model_args_reach_the_client():
    given = {"system_prompt": "Be brief.", "override_chat_template": False, "pairwise_tokenization": True}
    given["generation_parameters"] = {"temperature": 1, "stop_tokens": ["Q:"], "seed": 7}
    assert client_options(*resolved(entry := {"name": "aime24", "model_args": given})) == ClientOptions(
        generation={"max_new_tokens": 32768, "temperature": 1, "top_p": 0.95, "stop": ["Q:"]},
        seed=7,
        pairing="separate",
    )
    assert (config(entry)["chat_template"], config(entry)["model_parameters"]["system_prompt"]) == (False, "Be brief.")


def test_a_decoding_setting_that_no_engine_has_is_refused_before_the_run(lighteval):
    (problem,) = problems({"name": "aime24", "model_args": {"generation_parameters": {"length_penalty": 2}}})
    assert "length_penalty: 2, which no engine has" in problem.message and not problem.warning


@pytest.mark.parametrize("given", [{"truncation_side": "left"}, {"peft": "other/adapter"}])
def test_a_key_that_has_lost_its_meaning_is_refused_except_in_a_stored_plan(given):
    with pytest.raises(BadInput, match=r"no longer has a meaning.*Remove it"):
        resolved(entry := {"name": "gsm8k", "model_args": given})
    assert BenchmarkSettings.model_validate(entry, context=STORED).model_args == given


def test_a_trial_has_short_answers():
    assert client_options(for_trial(*resolved("aime24"))).token_limit == 64


def test_remote_code_is_trusted_only_when_the_user_said_so():
    assert "trust_remote_code" not in config("gsm8k")
    assert config("gsm8k", trust_remote_code=True)["trust_remote_code"] is True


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
    answers = named_answers(file, HARNESSES["lighteval"].sources(benchmark, {"results": results}))
    assert {answer["id"]: answer["scores"] for answer in answers} == {
        "g:a|0/7": {"g/acc": 1},
        "g:b|0/7": {"g/acc": 0},
        "t|0/7": {"t/acc": 1},
    }


def test_one_lighteval_task_at_two_few_shot_counts_keeps_both():
    results = {"t|0": {"acc": 0}, "t|5": {"acc": 1}}
    assert scores("lighteval", ["t|0", "t|5"], results) == {"t|0/acc": 0, "t|5/acc": 1}
