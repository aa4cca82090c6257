import os
import stat

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.runs import probe


@pytest.mark.parametrize("arguments", [["sync"], ["cancel"], ["prune", "--yes"]])
def test_a_command_that_writes_refuses_a_read_only_run(rig, cli, monkeypatch, arguments):
    (run := rig()).save(1)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)  # the tests may run as root
    status, _, message = cli(arguments[0], run.out, *arguments[1:])
    assert status == 2 and "cannot be written to" in message


@pytest.mark.parametrize(("run_mode", "file_mode"), [(0o775, 0o660), (0o700, 0o600)])
def test_a_strict_umask_takes_no_access_from_the_runs_group(rig, cli, run_mode, file_mode):
    (run := rig(benchmarks=[probe()])).save(1)
    run.ledger.root.chmod(run_mode)
    before = os.umask(0o077)
    try:
        cli("cancel", run.out)
    finally:
        os.umask(before)
    assert stat.S_IMODE(next(run.entry(1).folder.glob("request-*")).stat().st_mode) == file_mode


@pytest.mark.parametrize("url", ["ftp://host/model", "s3://bucket/model"])
def test_a_url_is_not_taken_for_a_folder(cli, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    checkpoint = write_checkpoint(tmp_path, 1)
    for arguments in (["export", checkpoint, url], ["bench", url, "--model", checkpoint]):
        status, _, message = cli(*arguments)
        assert status == 2 and "is a URL" in message
    assert list(tmp_path.iterdir()) == [checkpoint]
