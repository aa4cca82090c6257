"""Which checkpoints a `keep` policy keeps. Nothing here touches the disk."""

from collections.abc import Sequence
from dataclasses import dataclass

from onsave.base.ranking import best_first
from onsave.settings.run import Keep, Ranking


@dataclass(frozen=True)
class Candidate:
    step: int
    score: float | None = None
    protected: bool = False


def doomed(candidates: Sequence[Candidate], keep: Keep) -> list[int]:
    """The steps that no rule keeps. Candidates come in the order of their saving, and the newest always stays."""
    kept = {candidate.step for candidate in candidates[-(keep.last or 1) :]}
    kept |= {candidate.step for candidate in candidates if candidate.protected}
    kept |= {candidate.step for candidate in candidates if keep.every and candidate.step % keep.every == 0}
    kept |= set(ranked(candidates, keep)[: keep.best or 0])
    return [candidate.step for candidate in candidates if candidate.step not in kept]


def ranked(candidates: Sequence[Candidate], ranking: Ranking) -> list[int]:
    """The steps that have a score, best first. Of equal scores, the earlier step is the better."""
    return best_first({candidate.step: candidate.score for candidate in candidates}, ranking.mode)
