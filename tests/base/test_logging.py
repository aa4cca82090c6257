import logging
import os
import re

import pytest

from onsave.base.logging import logger, logging_to, repeat_warnings
from tests.support.runs import branch, probe


def test_a_script_that_turns_logging_off_still_gets_our_warnings(capsys):
    logging.disable(logging.CRITICAL)
    try:
        logger.warning("one\ntwo")
        logger.debug("not for the terminal")
    finally:
        logging.disable(logging.NOTSET)
    assert capsys.readouterr().err == "warning: one\n         two\n"


def test_the_log_file_has_times_and_tracebacks_but_no_token(tmp_path, capsys):
    with logging_to(log := tmp_path / "log", terminal=False):
        try:
            raise ValueError("hf_" + "a" * 30)
        except ValueError:
            logger.warning("100% failed", exc_info=True)
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d.* 100% failed\nTraceback", log.read_text())
    assert "ValueError: <token>" in log.read_text() and not capsys.readouterr().err
    repeat_warnings(log.read_text(), os.getpid() + 1)
    repeat_warnings(log.read_text(), os.getpid())
    assert capsys.readouterr().err == "warning: 100% failed\n"


@pytest.mark.slow
def test_each_upload_submission_and_deletion_is_logged(rig, command):
    run = rig(benchmarks=[probe()], keep={"last": 1}, keep_revisions={"last": 1})
    run.save(1)
    run.save(2)
    assert command("sync", run.out, "--wait")[0] == 0
    log = run.ledger.worker_log.read_text()
    for step in (1, 2):
        assert f"uploaded step {step} to {branch(step)}" in log and f"submitted probe of step {step}" in log
    assert f"deleted {run.out / 'checkpoint-1'}" in log and f"deleted the revision {branch(1)}" in log
