"""What rank 0 of a training process does for a run that publishes, from its start to its exit."""

import uuid
from pathlib import Path
from typing import Any

from onsave import trackers
from onsave.base.errors import Exit
from onsave.base.files import files_in, remove_temporary_folders
from onsave.base.logging import logger
from onsave.benchmarks.resolve import resolve_benchmarks
from onsave.checkpoints.pin import pin
from onsave.checkpoints.stamp import read_stamp
from onsave.jobs.schedulers import resolve_scheduler
from onsave.jobs.slurm_allocation import current_job_id
from onsave.ledger.ledger import Ledger
from onsave.ledger.records import NOT_OURS, RunRecord
from onsave.pipeline import at_exit, final_model
from onsave.pipeline.backlog import FINAL_MODEL_NOTE, Backlog
from onsave.pipeline.disk import DiskGuard
from onsave.pipeline.follow_up import can_follow_up, submit_follow_up
from onsave.pipeline.identity import known_run_id
from onsave.pipeline.intake import Intake
from onsave.pipeline.preflight import describe_destination
from onsave.pipeline.reconcile import watch
from onsave.pipeline.summary import command, progress_bar, summarize
from onsave.pipeline.supervisor import Supervisor
from onsave.pipeline.sync import try_again
from onsave.settings.parse import stored_settings
from onsave.settings.run import Settings


class Publishing:
    def __init__(self, output_dir: Path, settings: Settings, step: int, args: Any, cwd: Path) -> None:
        self.ledger = ledger = Ledger(output_dir)
        run_id, is_new = known_run_id(ledger), not ledger.exists()
        if not is_new:
            self._see_off_earlier_start()
            if step == 0 and args:  # a loop without a Trainer has yet to say where it resumes
                _warn_of_a_fresh_start(ledger)
        benchmarks = resolve_benchmarks(settings, ledger.objects)
        scheduler = resolve_scheduler(settings.scheduler) if benchmarks else settings.scheduler
        self._settings = settings = settings.model_copy(update={"benchmarks": benchmarks, "scheduler": scheduler})
        found = trackers.locate(settings.report_to, args)
        run = RunRecord(run_id=run_id or uuid.uuid4().hex, settings=settings.stored(), cwd=str(cwd), trackers=found)
        ledger.write_run(run)
        self._intake = Intake(ledger)
        if run_id is None:
            self._intake.disown(beyond=step)
        self._intake.adopt()
        self.disk = DiskGuard(ledger, settings.disk)
        self._supervisor: Supervisor | None = None
        self._follow_up: str | None = None
        self._interrupted = False

    @property
    def may_leave(self) -> bool:
        """Whether the process exits without waiting for uploads."""
        return self._interrupted or bool(self._follow_up and not self._settings.fail_on_unfinished)

    def start(self) -> None:
        settings = self._settings
        jobs = f"; benchmarks run on the {settings.scheduler} scheduler" if settings.benchmarks else ""
        destination = describe_destination(settings, self.ledger.output_dir)
        logger.info(f"checkpoints go to {destination}, as {settings.prefix}-step-NNNNNNNNN{jobs}.")
        if (job_id := current_job_id()) and can_follow_up(self.ledger, settings):
            self._follow_up = submit_follow_up(self.ledger, settings, [job_id])
        self._ensure_worker()
        at_exit.register(self.ledger.root, self._close)

    def resume_at(self, step: int) -> None:
        """The checkpoints that the run has been resumed through are its own, after all."""
        for entry in self.ledger.read().in_state("skipped"):
            if entry.reason == NOT_OURS and entry.step <= step:
                self._intake.take_again(entry)
        self._ensure_worker()

    def add(self, folder: Path, step: int, last: bool) -> None:
        save, stamp = self._intake.take(folder, step, last=last), read_stamp(folder)
        self.disk.add(save, sum(stamp.files.values()) if stamp else 0)
        if self._settings.disk.when_full == "skip":
            self.disk.skip_until_it_fits()
        self._ensure_worker()

    def finish(self, step: int, final_checkpoint: Path | None) -> None:
        for entry in self.ledger.read_step(step)[-1:]:
            if not entry.save.last:
                self._intake.mark_last(entry)
                self._ensure_worker()
        if final_checkpoint:
            final_model.request(self.ledger, final_checkpoint)
            self._ensure_worker()

    def interrupt(self) -> None:
        self._interrupted = True
        self._intake.adopt()

    def release(self) -> None:
        if self._supervisor:
            self._supervisor.release()

    def wait(self) -> None:
        self.release()
        if supervisor := self._supervisor:
            try:
                with progress_bar() as show:
                    for backlog in watch(self.ledger):
                        show(backlog)
                        if not supervisor.tend():
                            break
            except KeyboardInterrupt:
                supervisor.stop()
                raise
            finally:
                self._supervisor = None
                summarize(Backlog(self.ledger))

    def _close(self) -> Exit:
        if not self.ledger.exists():
            return Exit.OK
        if self.may_leave:
            self._leave()
            return Exit.OK
        self.wait()
        strict = self._settings.fail_on_unfinished
        return Backlog(self.ledger).exit_status(count_running=False) if strict else Exit.OK

    def _leave(self) -> None:
        """Exit without waiting for uploads. The worker goes on for as long as it is allowed to live."""
        self.release()
        for backlog in watch(self.ledger):
            if not (backlog.awaits_final_model and self._supervisor and self._supervisor.tend()):
                break
        summarize(backlog)
        if self._follow_up:
            logger.info(f"Slurm job {self._follow_up} will do the rest. Follow it with: {command(backlog, 'status')}")

    def _ensure_worker(self) -> None:
        if self._supervisor is None or self._supervisor.is_released:
            self._supervisor = Supervisor(self.ledger, self._settings.token)
            self._supervisor.start()

    def _see_off_earlier_start(self) -> None:
        """What the last start left unfinished keeps that start's benchmarks, config and tokenizer."""
        ledger = self.ledger
        if stored_settings(ledger.read_run().settings).publishes:
            Intake(ledger).adopt()
        ledger.write_note(FINAL_MODEL_NOTE, None)
        remove_temporary_folders(ledger.output_dir, of="checkpoint-*")
        try_again(ledger)
        for entry in ledger.read().in_state("pending", "failed"):
            if ledger.template.is_dir() and entry.pin.exists() and not entry.template.exists():
                pin(ledger.template, files_in(ledger.template), entry.template)


def _warn_of_a_fresh_start(ledger: Ledger) -> None:
    if steps := [entry.step for entry in ledger.read().current if entry.step and entry.reason != NOT_OURS]:
        logger.warning(
            f"{ledger.output_dir} holds a run that reached step {max(steps)}, and training starts again from 0. "
            "Each step that is saved again supersedes the earlier one.\n"
            "To go on with that run, add auto_resume. For a new one, use another output_dir and hub_model_revision."
        )
