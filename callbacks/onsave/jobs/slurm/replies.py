"""What an error from sbatch means for the job: it waits, it is refused permanently, or it is tried a few more times."""

import re

from onsave.jobs.job import JobPostponed, JobRefused, SchedulerUnavailable, SubmissionFailed
from onsave.jobs.slurm.client import SlurmError

# Slurm's own verdict comes last. Before it, a site's plug-in may print anything, such as "contact support".
_VERDICT = re.compile(r"(?:submission failed|allocation failure): (.*)")
_NO_ANSWER = re.compile(
    r"(?i)unable to contact|timed out|zero bytes|connection (refused|reset|failure)|message (send|receive) failure"
    r"|missing socket|standby mode|munge|credential|authentication|talking to database|connect to database"
    r"|SLURM_CONF names|configuration source"
)
_NOT_NOW = re.compile(
    r"(?i)temporar|try again|submissions disabled|inactive or drain|down, drained|DOWN state|not (available|usable) now"
    r"|nodes are busy|I/O error writing"
)
_NEVER = re.compile(
    r"(?i)invalid|unrecognized option|is ambiguous|requires an argument|mutually exclusive|not available|violates"
    r"|denied|not permitted|more processors|can ?not be satisfied|unspecified error|no partition specified"
    r"|specification (required|needs)|not in this partition|not supported|presently disabled|cli_filter plugin"
)
_SUBMIT_LIMIT = re.compile(r"(Max|Grp)Submit")

_FROM_A_LOGIN_NODE = (
    "If jobs cannot be submitted from here, set worker: false, and run `onsave sync --watch` elsewhere."
)
_ADVICE = {
    "(?i)time ?limit (specification|is invalid)|MaxWall": "Set slurm.time to a time that the partition allows.",
    "(?i)invalid account": "Set slurm.account to an account that may use the partition.",
    r"--mem\b": "If the site does not accept --mem, set slurm.request_memory: false.",
    "(?i)access/permission denied": f"Check the slurm settings. {_FROM_A_LOGIN_NODE}",
}


def translate_sbatch_error(error: SlurmError) -> JobRefused | SchedulerUnavailable:
    """The error to raise for a failed sbatch. Its message always includes Slurm's own."""
    words, verdict = str(error).rstrip("."), _verdict(error)
    if "could not be run" in verdict:
        return JobPostponed(f"{words}. {_FROM_A_LOGIN_NODE}")
    if is_submit_limit(error):
        return JobPostponed(f"Slurm takes no more jobs at present: {words}.")
    if is_outage(error):
        return SchedulerUnavailable(f"Slurm did not answer: {words}.")
    if _VERDICT.search(words) and _NOT_NOW.search(verdict):  # a site's own text may say "try again" about anything
        return JobPostponed(f"Slurm does not take the job at present: {words}.")
    if not _NEVER.search(verdict):
        return SubmissionFailed(f"Slurm did not accept the job: {words}.")
    advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, words))
    remedy = next(advice, "Check the slurm settings and the job's resources.")
    return JobRefused(f"Slurm refuses the job: {words}. {remedy}")


def account_refusal(error: SlurmError) -> JobRefused:
    return JobRefused(
        f"Slurm refuses the job: {str(error).rstrip('.')}. You have no other job in its account, so the queue is not "
        "full. Set slurm.account to an account that may submit jobs."
    )


def is_outage(error: SlurmError) -> bool:
    return bool(_NO_ANSWER.search(_verdict(error)))


def is_submit_limit(error: SlurmError | str) -> bool:
    return bool(_SUBMIT_LIMIT.search(str(error)))


def may_be_wrong_account(error: SlurmError) -> bool:
    """Whether a submit limit may mean a wrong account. Some sites give the default account a limit of zero jobs."""
    return "AssocMaxSubmitJobLimit" in str(error)


def found_no_nodes(error: SlurmError) -> bool:
    """Whether sbatch found no suitable nodes. `--test-only` also says this when they exist but are drained."""
    return "node configuration is not available" in _verdict(error)


def _verdict(error: SlurmError) -> str:
    return match[1] if (match := _VERDICT.search(str(error))) else str(error)
