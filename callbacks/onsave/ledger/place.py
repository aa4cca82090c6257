"""Where a revision is."""

from dataclasses import dataclass
from typing import Self

_HUB = "hf://"


@dataclass(frozen=True)
class Place:
    uri: str  # `hf://REPO@BRANCH`, or a folder relative to `_onsave/`. Empty if only the version is known
    version: str  # the commit

    @classmethod
    def on_hub(cls, repo: str, branch: str, commit: str) -> Self:
        return cls(f"{_HUB}{repo}@{branch}", commit)

    @property
    def repo(self) -> str | None:
        return self.uri.removeprefix(_HUB).partition("@")[0] if self.uri.startswith(_HUB) else None

    @property
    def path(self) -> str | None:
        return self.uri if self.uri and "://" not in self.uri else None
