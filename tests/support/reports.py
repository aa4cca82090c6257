"""Runs that exist only as records, for the report to draw."""

import hashlib
import math
import random
import statistics
from dataclasses import replace

from onsave.ledger.ledger import Ledger
from onsave.ledger.measure import Measure
from onsave.ledger.place import Place
from onsave.ledger.records import (
    Assignment,
    Attempt,
    Deletion,
    Publication,
    Result,
    RunRecord,
    SaveRecord,
    Skip,
    SkipKind,
    TrainingRecord,
    UploadRecord,
)
from onsave.ledger.save import Save
from onsave.scores.description import with_answers
from onsave.scores.items import keep_items


class Run:
    def __init__(self, folder, *benchmarks, arguments=None, **settings):
        """A benchmark is a name, or a name and its `every`."""
        self.folder, self.ledger, self._saves = folder, Ledger(folder), 0
        self._every = dict((item, 1) if isinstance(item, str) else item for item in benchmarks)
        listed = [{"name": name, "command": ["true"], "every": every} for name, every in self._every.items()]
        settings = {"callbacks": ["push_to_hub_revision"], "scheduler": "local", "benchmarks": listed, **settings}
        run = RunRecord(run_id="5f2c9e7a41d0", settings=settings, cwd=str(folder), arguments=arguments or {})
        self.ledger.write_run(run)
        self._jobs, self._steps, self._training = 0, set(), TrainingRecord(training_id="t0")
        self.ledger.write_training(self._training)

    def save(
        self,
        step,
        state="published",
        *,
        skipped=None,
        last=False,
        progress=None,
        given=False,
        error=None,
        url=None,
        repo=None,
        revision=None,
    ):
        """`progress` holds any of tokens, epoch and loss. A step that is saved again is a rollback."""
        self._saves += 1
        if step in self._steps:
            kept = {**self._training.ancestors, self._training.training_id: step - 1}
            self._training = TrainingRecord(training_id=f"t{self._saves}", sequence=self._saves, ancestors=kept)
            self.ledger.write_training(self._training)
        self._steps.add(step)
        plans = {name: "plan" for name, every in self._every.items() if last or step % every == 0}
        skipped = Skip(SkipKind.ERROR, skipped) if isinstance(skipped, str) else skipped
        revision = revision or f"main-step-{step:09d}"
        fields = {"plans": plans, "skipped": skipped, "given": given, "revision": revision, **(progress or {})}
        fields["training"] = self._training.training_id
        self.ledger.write_save(
            record := SaveRecord(step=step, save_id=f"s{self._saves}", sequence=self._saves, **fields)
        )
        save = Save.of(self.ledger.folder_of(step, record.save_id), record)
        if skipped:
            return save
        if state in ("published", "pruned"):
            commit = hashlib.sha1(record.save_id.encode()).hexdigest()
            place = (
                Place.on_hub(repo or "acme/model", revision, commit)
                if url or repo
                else Place(f"revisions/{revision}", commit)
            )
            (self.ledger.revisions / revision).mkdir(parents=True, exist_ok=True)
            self.ledger.write_publication(save, Publication(place=place, url=url))
        else:
            self.ledger.write_upload(save, UploadRecord(error=error, failed=state == "failed"))
        if state == "pruned":
            self.ledger.write_deletion(save, Deletion(place=place))
        return save

    def job(
        self,
        save,
        benchmark,
        scores=None,
        state="done",
        *,
        answers=None,
        definition="d",
        error=None,
        log_tail=None,
        **fields,
    ):
        """`answers` is a list of them. `fields` are those of the result."""
        self._jobs += 1
        (folder := self.job_folder(save, benchmark)).mkdir(parents=True, exist_ok=True)
        name = folder.name
        (folder / "log.txt").write_text(f"log of step {save.step}\n")
        if answers:
            assert keep_items(folder, answers) is None
        assigned = {benchmark: Assignment(request=0, number=0, plan="plan", definition=definition, folder=name)}
        attempt = Attempt(
            name=name, sequence=self._jobs, run_id="5f2c9e7a41d0", benchmarks=assigned, error=error, log_tail=log_tail
        )
        self.ledger.write_attempt(
            save, replace(attempt, state={"done": "succeeded", "pending": "submitting"}.get(state, state))
        )
        if state == "done":
            fields |= {"sequence": self._jobs, "folder": name, "measure": Measure(definition=definition)}
            self.ledger.write_result(
                save, with_answers(Result(benchmark=benchmark, scores=scores or {}, **fields), folder)
            )
        return folder

    def job_folder(self, save, benchmark):
        return save.job_folder(hashlib.sha1(ascii(benchmark).encode()).hexdigest()[:8])

    def answered(self, entry, benchmark, items, metric="acc", score=None, texts=None, **fields):
        """A job with answers. `items` has each item's score, or a list of the scores of its samples."""
        items = items if isinstance(items, dict) else dict(enumerate(items))
        samples = {str(name): given if isinstance(given, list) else [given] for name, given in items.items()}
        means = [statistics.fmean(values) for values in samples.values()]
        fields.setdefault("stderr", {metric: statistics.stdev(means) / math.sqrt(len(means))})
        answers = [
            {"id": name, "scores": {metric: value}, "input": f"question {name}", "target": f"answer {name}"}
            | {"output": f"step {entry.step} says {value} to {name}"}
            for name, values in samples.items()
            for value in values
        ]
        scores = {metric: statistics.fmean(means) if score is None else score}
        return self.job(entry, benchmark, scores, answers=[answer | (texts or {}) for answer in answers], **fields)

    def curve(self, benchmark, metric, values):
        for step, value in values.items():
            self.job(self.save(step), benchmark, {metric: value})
        return self


def ablation(folder, runs, checkpoints, items=200):
    """The folders of runs with made-up answers to two benchmarks, their average, and a loss."""
    noise = random.Random(0)
    for number in range(runs):
        rate, batch = 1e-5 * (1 + number), 32 * (1 + number % 2)
        arguments = {"model": "acme/base", "learning_rate": rate, "per_device_train_batch_size": batch}
        averages = {"all": ["math/acc", "code/acc"]}
        run = Run(folder / f"lr-{number + 1}e-5", "math", "code", arguments=arguments, averages=averages)
        for index in range(1, checkpoints + 1):
            skill = (1 - math.exp(-3 * index / checkpoints)) * (0.5 + 0.3 * math.sin(number / 2))
            progress = {"tokens": index * 4_000_000, "epoch": index / checkpoints, "loss": 2 - skill}
            entry = run.save(index * 6400 // batch, progress=progress)
            for name, ease in (("math", 1), ("code", 0.6)):
                right = [int(item / items + noise.gauss(0, 0.1) < skill * ease) for item in range(items)]
                run.answered(entry, name, right)
        yield run.folder


def long_run(folder, checkpoints):
    """Four benchmarks with made-up scores, one of them with 57 metrics, and gaps of each kind if there is room."""
    noise = random.Random(0)
    run = Run(folder, "math", ("code", 500), "held_out", "subjects")
    for index in range(1, checkpoints + 1):
        step, progress = index * 100, 1 - math.exp(-4 * index / checkpoints)
        if index in (120, 121, 122, 123, 124):
            run.save(step, skipped="the disk budget was reached")
            continue
        if index == 200:
            run.save(step, "failed", error="403 from the Hub: storage limit reached")
            continue
        entry = run.save(step, last=index == checkpoints)
        if index in (60, 62):
            run.job(entry, "math", state="failed", error="exit status 1")
        elif index > 290:
            run.job(entry, "math", state="running")
        else:
            run.job(entry, "math", {"acc": 0.2 + 0.4 * progress + noise.gauss(0, 0.008)}, stderr={"acc": 0.021})
        if step % 500 == 0 or index == checkpoints:
            run.job(entry, "code", {"pass@1": 0.1 + 0.2 * progress + noise.gauss(0, 0.01)}, stderr={"pass@1": 0.02})
        run.job(entry, "held_out", {"perplexity": 30 - 21 * progress + 3 * (index / checkpoints) ** 3})
        scores = {f"subject_{n}/acc": 0.25 + progress * (n % 7 + 2) / 16 + noise.gauss(0, 0.01) for n in range(57)}
        run.job(entry, "subjects", scores, stderr=dict.fromkeys(scores, 0.03))
    return run
