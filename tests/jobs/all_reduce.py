"""A plain torch.distributed script. Each rank reports the sum of 1 + rank over all ranks, and what it was given."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
report = {"sum": total.item(), "argv": sys.argv[1:], "cpus": sorted(os.sched_getaffinity(0)), "env": dict(os.environ)}
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(report))
if "ONSAVE_RESULT" in os.environ and dist.get_rank() == 0:  # it is a benchmark
    Path(os.environ["ONSAVE_RESULT"]).write_text(json.dumps({"sum": total.item()}))
dist.destroy_process_group()
