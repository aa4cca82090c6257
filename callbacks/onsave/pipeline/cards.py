"""Model cards: a short one for each revision, and the score table on the front page."""

import html
import json
import re
from pathlib import Path

from onsave.checkpoints.layout import ADAPTER_CONFIG
from onsave.ledger.records import SaveRecord
from onsave.ledger.view import RunView


def revision_card(folder: Path, save: SaveRecord, run_id: str) -> str:
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    # JSON is valid YAML, and bad front matter would make the Hub refuse the whole commit.
    front_matter = {"library_name": "peft" if is_adapter else "transformers", "tags": ["onsave"]}
    return (
        "---\n"
        + "".join(f"{key}: {json.dumps(value)}\n" for key, value in front_matter.items())
        + f"---\n\n# {save.revision}\n\n"
        f"The {'adapter' if is_adapter else 'model'} after {save.step:,} steps of the training run `{run_id}`.\n"
        "`onsave.json` lists the size and sha256 of each file.\n"
    )


def score_table(view: RunView) -> str:
    """Markdown, or nothing while there is no score."""
    scored = [entry for entry in view.current if any(job.scores for job in entry.jobs.values())]
    columns = sorted({f"{name}/{metric}" for e in scored for name, job in e.jobs.items() for metric in job.scores})
    rows = [["Step", "Revision", *columns], ["---:", "---", *["---:"] * len(columns)]]
    rows[0] = [_text(cell) for cell in rows[0]]
    for entry in scored:
        scores = ["" if (score := entry.score(column)) is None else f"{score:.4g}" for column in columns]
        rows.append([str(entry.step), _text(entry.push.revision or "") if entry.state == "published" else "", *scores])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) if scored else ""


def with_table(card: str, prefix: str, table: str) -> str:
    """The card with this prefix's table replaced or added. What people wrote around it stays."""
    start, end = f"<!-- onsave scores: {prefix} -->", f"<!-- end of onsave scores: {prefix} -->"
    section = f"{start}\n## Scores of {_text(prefix)}\n\n{table}{end}"
    before, started, rest = card.partition(start)
    _, ended, after = rest.partition(end)
    return before + section + after if started and ended else f"{card.rstrip()}\n\n{section}\n".lstrip()


def _text(name: str) -> str:
    return re.sub(r"[\\`*\[\]|$~]", lambda match: f"&#{ord(match[0])};", html.escape(name))
