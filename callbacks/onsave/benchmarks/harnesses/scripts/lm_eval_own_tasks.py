"""Runs `lm-eval run --config FILE`, but skips the index of built-in tasks if the config has only custom tasks.

That index parses over ten thousand files in every job, which takes longer than scoring a small model.
This runs in the harness's interpreter, so it must not import onsave.
"""

import runpy
import sys
from functools import partialmethod
from pathlib import Path

import yaml
from lm_eval.tasks import TaskManager

if __name__ == "__main__":
    config = yaml.safe_load(Path(sys.argv[-1]).read_bytes())
    own = TaskManager(include_path=config["include_path"], include_defaults=False)
    if set(config["tasks"]) <= set(own.all_subtasks):  # a group or a tag may include built-in tasks
        TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)
    runpy.run_module("lm_eval", run_name="__main__")
