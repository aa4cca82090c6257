"""One entry of the `benchmarks` list."""

from pydantic import PositiveInt

from onsave.settings.jobs import LauncherName, Resources
from onsave.settings.types import Many, Section


class BenchmarkSettings(Section):
    name: str
    command: Many[str] | None = None
    every: PositiveInt | None = None
    resources: Resources | None = None
    launcher: LauncherName = "python"
