"""`python -m onsave.trl.script sft --config R`: runs trl's script for that command, as one rank of any launcher."""

import sys

from onsave.trl.commands import run_training

if __name__ == "__main__":
    sys.exit(run_training("".join(sys.argv[1:2]), sys.argv[2:], start_ranks=False))
