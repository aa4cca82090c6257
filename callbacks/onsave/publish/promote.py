"""`onsave promote`: chooses a revision, and puts it on `main` in one verified commit."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onsave.base.errors import BadInput, OnsaveError, unknown
from onsave.base.logging import logger
from onsave.base.ranking import best_first
from onsave.ledger.ledger import Ledger
from onsave.ledger.save import Save
from onsave.ledger.view import RunView, mode_of
from onsave.publish.model_card import repo_of_cached, score_names, with_promoted
from onsave.settings.parse import stored_settings
from onsave.stores.manifest import MANIFEST, Digest, Manifest, read_manifest
from onsave.stores.registry import open_store_of
from onsave.stores.store import CARD, MAIN, Head, Promotion, Store, card_text, on_head_of_main

# `from_pretrained` finds these by their names, so one of an earlier model would change what it loads.
_WEIGHTS = {
    "model": "safetensors",
    "pytorch_model": "bin",
    "adapter_model": "(safetensors|bin)",
    "tf_model": "h5",
    "flax_model": "msgpack",
}
_VARIANT, _SHARD = r"(\.(fp|bf)(8|16|32))?", r"((\.safetensors)?-[0-9]+-of-[0-9]+)?"
_MODEL_FILES = re.compile(
    "".join(rf"{stem}{_VARIANT}{_SHARD}{_VARIANT}\.{end}(\.index{_VARIANT}\.json)?|" for stem, end in _WEIGHTS.items())
    + r"(adapter_|generation_)?config\.json|modules\.json"
)
_TOKENIZER_FILES = re.compile(
    r"(tokenizer|special_tokens_map|added_tokens|vocab|chat_template)\.json|tokenizer\.model|(vocab|merges)\.txt"
    r"|chat_template\.jinja|additional_chat_templates/.+\.jinja"
)
_ONLY_OURS = "Only a step that the run has published can be promoted."


@dataclass(frozen=True)
class Promoted:
    where: str  # what `from_pretrained` takes
    commit: str | None  # None if `main` held all of it already
    deleted: Collection[str]


def save_at(view: RunView, step: int) -> Save:
    save = next((save for save in view.current if save.step == step), None)
    if save and save.record.given:
        raise BadInput(f"--step: step {step} is a model that was given to `onsave bench --model`. {_ONLY_OURS}")
    if save is None:
        steps = ", ".join(str(save.step) for save in view.curve if save.is_own_revision) or "none"
        raise BadInput(f"--step: the run has not saved step {step}. Its published steps are: {steps}.")
    if save.state == "pruned":
        raise BadInput(f"--step: keep_revisions has deleted the revision of step {step}. Choose another step.")
    if save.state != "published":
        reason = f": {save.reason.rstrip('.')}" if save.reason else ""
        raise BadInput(f"--step: step {step} is {save.state}, and not published{reason}. See `onsave status`.")
    if save.abandoned:
        logger.warning(f"step {step} is from a training that was abandoned, so the card gives no scores for it.")
    return save


def best_save(view: RunView, by: str | None, mode: str | None) -> tuple[Save, str]:
    """The published step with the best current score, and why it is the best."""
    curve = {save.step: save for save in view.curve if not save.record.given}
    if view.curve and not curve:
        raise BadInput(f"{view.root.parent} has only models that were given to `onsave bench --model`. {_ONLY_OURS}")
    names = list(dict.fromkeys(name for save in curve.values() for name in score_names(save)))
    if not names:
        raise BadInput("the run has no current scores to find the best step by. Name a step with --step.")
    by = by or next(iter(view.stated_modes), names[0] if len(names) == 1 else None)
    if by is None:
        raise BadInput(f"the run has several scores: {', '.join(names)}. Choose one with --by, or a step with --step.")
    if by not in names:
        raise BadInput(f"no step has a current score to rank by: {unknown('score', by, names)}")
    mode = mode or mode_of(by, view)
    order = best_first({step: save.score(by) for step, save in curve.items()}, mode)
    if (best := next((curve[step] for step in order if curve[step].is_own_revision), None)) is None:
        raise BadInput(f"keep_revisions has deleted each revision that has {by}. Name a step with --step.")
    if best.step != order[0]:
        logger.warning(f"step {order[0]} has the best {by}, but its revision was deleted.")
    unscored = [step for step, save in curve.items() if save.score(by) is None and (save.jobs or save.is_own_revision)]
    if unscored:
        listed = ", ".join(map(str, unscored[:10])) + (f" and {len(unscored) - 10} more" if unscored[10:] else "")
        logger.warning(f"these steps have no current {by}, and were not compared: {listed}.")
    return best, f"the {'lowest' if mode == 'min' else 'highest'} {by}, {best.score(by):.4g}"


def promote(ledger: Ledger, view: RunView, save: Save) -> Promoted:
    (store := open_store_of(save.place, stored_settings(view.run.settings), ledger)).set_timeouts()
    branch, commit = save.record.revision, str(save.commit)
    if (head := store.head(branch)) is None:
        raise OnsaveError(f"{branch} is no longer in {store.description}. Choose another step with --step.")
    manifest = read_manifest(save.folder) or head.manifest
    if manifest is None or manifest.save_id != save.record.save_id:
        raise OnsaveError(f"{branch} has no manifest of step {save.step}. Choose another step with --step.")
    if differences := manifest.differences(store.digests(branch, commit, only=manifest.files)):
        raise OnsaveError(f"{branch} is not what was published, so it is not promoted: {', '.join(differences)}.")
    _require_another_base(store, view, save)
    return on_head_of_main(store, partial(_promote_onto, store, view, save, manifest))


def _require_another_base(store: Store, view: RunView, save: Save) -> None:
    """An adapter may have been trained on the model that `main` holds. Promoting it would delete that model."""
    facts = (save.publication and save.publication.model) or store.model_facts(save.record.revision, str(save.commit))
    if not (base := facts.get("base_model")):
        return
    if store.is_remote:
        is_main = (repo_of_cached(base) or base).lower() == store.main_name.lower()
    else:
        is_main = Path(view.run.cwd, base).resolve() == Path(store.main_name).resolve()
    if is_main:
        raise BadInput(
            f"step {save.step} is an adapter for {base}. Promoting it would delete that model, which it needs. "
            "Load the adapter from its revision, or make a full model with `onsave export --merge-adapter`."
        )


def _promote_onto(store: Store, view: RunView, save: Save, manifest: Manifest, main: Head | None) -> Promoted:
    branch, commit = save.record.revision, str(save.commit)
    card = card_text(store.read(MAIN, main.commit, CARD), store) if main and CARD in main.names else ""
    card = with_promoted(card, view, save, store.read(branch, commit, CARD).decode())
    # The manifest on `main` leaves out the card, which people and `score_card` edit.
    manifest = replace(manifest, files={name: digest for name, digest in manifest.files.items() if name != CARD})
    write = {CARD: card.encode(), MANIFEST: manifest.encode()}
    stale = _stale_files(main, manifest) if main else []
    expected = replace(manifest, files=manifest.files | {name: Digest.of(content) for name, content in write.items()})

    def differences(at: str) -> list[str]:
        return expected.differences(store.digests(MAIN, at, only={*expected.files, *stale}))

    where = store.main_name
    if main and main.manifest == manifest and not differences(main.commit):
        return Promoted(where, None, [])
    message = f"Promote step {save.step} ({branch}, {commit[:8]})"
    promotion = Promotion(message=message, source=branch, commit=commit, copy=manifest.files, write=write, delete=stale)
    new = store.promote(promotion, main)
    if found := differences(new):
        raise OnsaveError(
            f"{MAIN} is not what was sent, at commit {new[:8]}: {', '.join(found)}. Run the command again."
        )
    return Promoted(where, new, stale)


def _stale_files(main: Head, new: Manifest) -> list[str]:
    """The files of the model that `main` holds now. The user's tokenizer stays if the new model has none."""
    patterns = [_MODEL_FILES, _TOKENIZER_FILES] if "tokenizer_config.json" in new.files else [_MODEL_FILES]
    old = {name for name in main.names if any(pattern.fullmatch(name) for pattern in patterns)}
    if main.manifest:
        old |= main.names & main.manifest.files.keys()
    return sorted(old - {*new.files, CARD, MANIFEST})
