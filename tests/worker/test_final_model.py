import os
import shutil
import signal

import pytest

from onsave.export.model import export
from onsave.ledger.lease import Lease
from onsave.run import supervisor
from onsave.worker import final_model
from onsave.worker.maintenance import MaintenanceLane
from tests.support.rig import value_in


@pytest.fixture
def ended(rig):
    run = rig()
    (run.out / "model.safetensors").write_bytes(b"an earlier run's")
    os.utime(run.out / "model.safetensors", (0, 0))
    run.save(7)
    run.ledger.template.mkdir()
    (run.ledger.template / "config.json").write_bytes((run.out / "checkpoint-7" / "config.json").read_bytes())
    final_model.request(run.ledger, run.out / "checkpoint-7")
    return run


def test_it_is_held_until_the_script_ends_or_a_sync_comes(ended, command):
    ended.maintain()
    assert (ended.out / "model.safetensors").read_bytes() == b"an earlier run's"
    (ended.out / "config.json").write_text("the script's")
    assert command("sync", ended.out)[0] == 0
    assert value_in((ended.out / "model.safetensors").read_bytes()) == 7
    assert (ended.out / "config.json").read_text() == "the script's"


def test_a_model_that_the_script_saved_itself_is_left_alone(ended):
    (ended.out / "model.safetensors").write_bytes(b"merged")
    final_model.make_ready(ended.ledger)
    ended.maintain()
    assert (ended.out / "model.safetensors").read_bytes() == b"merged"
    assert ended.ledger.final_model.read() is None


def test_it_outlives_its_checkpoint_and_a_killed_export_and_leaves_no_working_files(ended):
    shutil.rmtree(ended.out / "checkpoint-7")
    (ended.ledger.root / "_tmp-0123abcd-final-model").mkdir()
    final_model.make_ready(ended.ledger)
    ended.maintain()
    assert value_in((ended.out / "model.safetensors").read_bytes()) == 7
    assert not list(ended.ledger.root.glob("*final*"))


def test_a_new_start_releases_the_pinned_files(ended):
    ended.restart(7)
    assert not list(ended.ledger.root.glob("*final*"))


@pytest.mark.parametrize("has_read_all", [False, True])
def test_an_export_that_a_later_training_overtakes_does_not_give_the_final_model(ended, monkeypatch, has_read_all):
    def overtaken(*given, **options):
        monkeypatch.setattr(final_model, "export", export)
        if has_read_all:
            export(*given, **options)
        final_model.close_request(ended.ledger)
        ended.save(9)
        final_model.request(ended.ledger, ended.out / "checkpoint-9")
        if not has_read_all:
            export(*given, **options)

    monkeypatch.setattr(final_model, "export", overtaken)
    for _ in range(2):
        final_model.make_ready(ended.ledger)
        ended.maintain()
    assert value_in((ended.out / "model.safetensors").read_bytes()) == 9


@pytest.mark.slow
@pytest.mark.parametrize("has_earlier_model", [False, True])
def test_a_slurm_job_leaves_it_to_the_follow_up_unless_another_model_is_in_its_place(
    ended, slurm, monkeypatch, capsys, has_earlier_model
):
    monkeypatch.setenv("SLURM_JOB_ID", job := slurm.run("sbatch", "--parsable", "--hold", "--wrap=true").strip())
    weights = ended.out / "model.safetensors"
    lease = Lease(ended.ledger.root / f"{MaintenanceLane.name}.lease")
    if not has_earlier_model:
        weights.unlink()
        assert lease.acquire()  # as if the export took hours
    training = supervisor.WorkerSupervisor(ended.ledger, ended.settings, before_exit=lambda: None)
    monkeypatch.setattr(supervisor, "_supervisors", {})
    training.start()

    training.on_exit()

    assert weights.exists() == has_earlier_model
    assert ("writes the final model" in capsys.readouterr().err) != has_earlier_model
    if not has_earlier_model:
        training._worker.send_signal(signal.SIGTERM)  # the allocation ends
        slurm.run("scancel", job)
        lease.release()
        slurm.wait_until_idle()
    assert value_in(weights.read_bytes()) == 7
