"""What a result measures, and the one test of whether two results measure the same thing."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Measure:
    """All fields but `engine` are digests."""

    definition: str  # the recipe's entry, and its code. Only this is known before the job has run
    # From the job's answers. Empty if it left none.
    items: str = ""  # their ids and targets
    prompts: str = ""  # their questions, before any chat template
    # From a harness. Empty for a program or a function: it decodes and grades by itself, as its definition says.
    decoding: str = ""
    grader: str = ""
    engine: str = ""


def why_different(first: Measure, second: Measure) -> str | None:
    """None if scores with these measures may be ranked, averaged or compared. Otherwise it completes "measured ...".

    Items and prompts count only where both are known, because a program need not write its answers.
    """
    if first.definition != second.definition:
        return "with different definitions"
    if first.items and second.items and first.items != second.items:
        return "on different items"
    if first.prompts and second.prompts and first.prompts != second.prompts:
        return "with different questions"
    if first.engine != second.engine:
        return f"on different engines ({first.engine or 'not recorded'} and {second.engine or 'not recorded'})"
    if first.decoding != second.decoding:
        return "with different decoding"
    return "with different graders" if first.grader != second.grader else None
