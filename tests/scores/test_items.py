"""What programs write to ONSAVE_ITEMS, from the job's end to the kept files."""

import json
from pathlib import Path

import pandas as pd
import pytest

from onsave.base.files import files_in
from onsave.scores.items import InvalidItems, NoItems, keep_items, keep_written_items, read_items, read_lines
from tests.support.benchmarks import kept_answers


def finish(rig, content):
    """Ends a job that wrote these items. Returns the run and the job's folder, before it is collected."""
    run = rig(benchmarks=[{"name": "b", "command": ["true"]}])
    run.save(1)
    run.score({})
    (job,) = run.queue.active()
    run.queue.end(job, m=0.5)
    Path(job.env["ONSAVE_ITEMS"]).write_bytes(content)
    return run, job.folder


def test_items_are_compressed_when_the_job_is_collected_and_stay_out_of_the_revision(rig):
    lines = [
        {"id": 10, "scores": {"m": True}, "output": "é\ud800", "seconds": 2},
        {"id": "9", "scores": {"m": 0}, "input": [{"role": "user"}]},
        {"id": 10, "scores": {"m": 1.0, "other": 3}},
    ]
    run, folder = finish(rig, "\n\n".join(map(json.dumps, lines)).encode())
    for _ in ("before it is collected", "after"):
        items = read_items(folder)
        assert (items.scores("m").ids, items.scores("m").means.tolist()) == (["9", "10"], [0, 1])
        assert items.counts == {"m": 2, "other": 1}
        assert items.answer("10", "m", highest=True)["output"] == "é?"
        run.dispatch()
    assert run.entry(1).score("b/m") == 0.5
    assert sorted(path.name for path in folder.glob("item*")) == ["item-scores.npz", "items.jsonl.gz"]
    assert [(answer["id"], answer["sample"]) for answer in kept_answers(folder)] == [("10", 0), ("9", 0), ("10", 1)]
    assert not [name for name in files_in(run.ledger.revisions) if "item" in name]


@pytest.mark.parametrize(
    "line",
    [
        *(b"{", b"[]", b"\xff", b"[" * 10**5, b'{"scores": {}}', b'{"id": 1.5, "scores": {}}', b'{"id": 1}'),
        *(b'{"id": 1, "scores": {"m": %s}}' % value for value in (b"NaN", b'"1"', b"null", b"9" * 400)),
    ],
    ids=lambda line: ascii(line[:30]),
)
def test_a_malformed_file_costs_the_items_and_not_the_score(rig, capsys, line):
    run, folder = finish(rig, b'{"id": 0, "scores": {"m": 1}}\n' + line)
    run.dispatch()
    assert run.entry(1).score("b/m") == 0.5
    assert "warning: b at step 1: the score counts, but its items are not kept: line 2" in capsys.readouterr().err
    with pytest.raises(InvalidItems, match=r"line 2 of items\.jsonl"):
        read_items(folder)
    assert (folder / "items.jsonl").exists() and not (folder / "items.jsonl.gz").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"id": 1 "scores": {}}', "it is not JSON at character 10 (Expecting ',' delimiter)."),
        ('{"id": 1, "scores": {"m": "1"}}', """its score 'm' is "1", which is not a finite number."""),
        ('{"id": 1, "scores": {"m": null}}', "its score 'm' is null,"),
    ],
)
def test_the_message_has_one_line_number_and_the_wrong_value(tmp_path, line, cause):
    (path := tmp_path / "items.jsonl").write_text(f"\n\n{line}\n")
    with pytest.raises(InvalidItems) as raised:
        list(read_lines(path))
    assert str(raised.value).startswith(f"line 3 of items.jsonl is not valid: {cause}")


def test_no_failure_to_keep_the_items_costs_the_score(rig, tmp_path, monkeypatch):
    assert "ZeroDivisionError" in keep_items(tmp_path, (1 / 0 for _ in "x"))
    run, folder = finish(rig, b'{"id": 0, "scores": {"m": 1}}')
    unlink = Path.unlink

    def refuse(path, **options):
        if path == folder / "items.jsonl":
            raise PermissionError(path)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", refuse)
    run.dispatch()
    assert (run.entry(1).score("b/m"), read_items(folder).counts) == (0.5, {"m": 1})


def test_an_empty_file_is_no_items(rig):
    run, folder = finish(rig, b"")
    run.dispatch()
    with pytest.raises(NoItems):
        read_items(folder).scores("m")


def test_pandas_reads_a_large_file_and_any_answer_can_be_read_alone(tmp_path):
    answers = [{"id": str(n // 2), "scores": {"m": n % 2}, "output": f"{n} " * 200} for n in range(1000)]
    assert keep_items(tmp_path, answers) is None
    table = pd.read_json(tmp_path / "items.jsonl.gz", lines=True, dtype={"id": str})
    assert table[["id", "scores", "output"]].to_dict("records") == answers
    assert (tmp_path / "items.jsonl.gz").stat().st_size < 50_000
    items = read_items(tmp_path)
    for n in range(0, 1000, 37):
        assert items.answer(str(n // 2), "m", highest=bool(n % 2))["output"] == answers[n]["output"]


@pytest.mark.parametrize("name", ["items.jsonl.gz", "item-scores.npz"])
@pytest.mark.parametrize("kept", [0, 30])
def test_a_damaged_file_is_named(tmp_path, name, kept):
    keep_items(tmp_path, [{"id": "1", "scores": {"m": 1}}])
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(InvalidItems, match="cannot be read"):
        read_items(tmp_path).answer("1", "m", highest=True)


def test_the_items_of_a_job_without_a_score_are_not_kept(rig):
    """They would hide those that the job writes when it is run again by hand."""
    run, folder = finish(rig, b'{"id": 0, "scores": {"m": 1}}')
    (folder / "result.json").unlink()
    run.dispatch()
    assert (run.entry(1).jobs["b"].state, (folder / "item-scores.npz").exists()) == ("failed", False)


def test_a_line_past_the_limit_is_refused_without_being_read(tmp_path):
    with (tmp_path / "items.jsonl").open("wb") as file:
        file.write(b'{"id": 1, "scores": {}}\n[')
        file.truncate(2**36)  # sparse
    assert "line 2 of items.jsonl is not valid: it is longer than 32 MiB" in keep_written_items(tmp_path)
