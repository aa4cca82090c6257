from onsave.worker.regressions import ScoreHistory
from tests.support.reports import Run

LOW = [1] * 14 + [0] * 26
HIGH = [0] * 2 + [1] * 22 + [0] * 16  # p = 0.031 against LOW


def regressions(run, benchmark="b"):
    history, view = ScoreHistory(), run.ledger.read()
    for save in view.saves:
        history.note(save, benchmark)
    return [(event["step"], event["best_step"]) for event in history.regressions(view, benchmark, set(view.steps))]


def run_with(folder, *curve, **settings):
    run = Run(folder, "b", **settings)
    for step, items in enumerate(curve, 1):
        run.answered(run.save(step), "b", items)
    return run


def test_it_allows_for_the_number_of_steps_so_far(tmp_path):
    assert regressions(run_with(tmp_path / "two", HIGH, LOW)) == [(2, 1)]
    assert regressions(run_with(tmp_path / "four", HIGH, HIGH, LOW, [0] * 40)) == [(4, 1)]


def test_it_follows_the_mode(tmp_path):
    run = run_with(tmp_path, [0] * 40, HIGH, LOW, [0] * 40, best_branch={"by": "b/acc", "mode": "min"})
    assert regressions(run) == [(2, 1), (3, 1)]


def test_nothing_is_said_of_scores_without_an_uncertainty(tmp_path):
    assert regressions(Run(tmp_path, "b").curve("b", "acc", {1: 0.9, 2: 0.1})) == []
