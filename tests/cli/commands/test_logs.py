from onsave.cli.commands import logs
from onsave.jobs.folder import JobStatus, record_outcome
from tests.support.runs import probe


def started(rig):
    run = rig(benchmarks=[probe()])
    run.save(1)
    run.save(2)
    run.score({})
    for job in run.queue.submitted:
        job.folder.mkdir(parents=True)
    return run, *(job.folder / "log.txt" for job in run.queue.submitted)


def test_a_log_is_shown_as_text(rig, cli):
    run, first, second = started(rig)
    assert "printed nothing" in cli("logs", run.out)[2]
    first.write_bytes(b"\x1b]0;title\x07\x1b[2J\xff\xc2\x9b\n10%\r20%\r\na\tb hf_" + b"x" * 30)
    second.write_text("second\n")
    shown = cli("logs", run.out, "--step", 1)[1].splitlines()
    assert shown == [
        f"==> step 1, probe: {first} <==",
        r"\x1b]0;title\x07\x1b[2J\xff\x9b",
        "10%",
        "20%",
        "a\tb <token>",
    ]
    assert cli("logs", run.out)[1].endswith("<==\nsecond\n")


def test_follow_prints_each_line_once_and_ends_with_the_job(rig, cli, monkeypatch):
    run, log, _ = started(rig)
    pieces = [b"one\ntw", b"o \xc3", b"\xa9\nend"]

    def job_goes_on(seconds):
        with log.open("ab") as file:
            file.write(pieces.pop(0))
        if not pieces:
            record_outcome(log.parent, JobStatus("1", "failed"))

    monkeypatch.setattr(logs.time, "sleep", job_goes_on)
    assert cli("logs", run.out, "--follow", "--step", 1)[1].splitlines()[1:] == ["one", "two é", "end"]
