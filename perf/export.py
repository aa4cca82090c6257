"""Export of FSDP shards, compared with `accelerate merge-weights` and `cp`."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from perf.measure import Row, interleave, process_cost, seconds

T = TypeVar("T")
RANKS = 2
_SCRIPTS = Path(sys.executable).parent
_SIZES = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 8192}
_LAYER_BYTES = 4 * 16 * 1024**2


def measure(scratch: Path, scale: int) -> list[Row]:
    """Scale 1 is 0.4 GB of float32 weights."""
    run, dest = scratch / "export-run", scratch / "export-dest"
    checkpoint, template = run / "checkpoint-1", run / "_onsave" / "template"
    shards = checkpoint / "pytorch_model_fsdp_0"
    # Large allocations happen only in child processes: Linux counts this process's peak memory into a child's.
    launch = [_SCRIPTS / "torchrun", "--nproc-per-node", str(RANKS), "--local-addr", "127.0.0.1"]
    subprocess.run([*launch, "-m", "perf.export", "write", run, str(scale)], check=True, stdout=subprocess.DEVNULL)
    size = f"{sum(path.stat().st_size for path in shards.iterdir()) / 1e9:.1f} GB"

    def with_cleanup(action: Callable[[], T]) -> Callable[[], T]:
        def run_and_clean() -> T:
            try:
                return action()
            finally:
                shutil.rmtree(dest, ignore_errors=True)

        return run_and_clean

    def process(*argv: str | Path) -> Callable[[], tuple[float, float]]:
        return with_cleanup(lambda: process_cost(argv))

    def call(**options: object) -> Callable[[], float]:
        argv = [sys.executable, "-m", "perf.export", "time", checkpoint, dest, template, json.dumps(options)]
        return with_cleanup(lambda: float(subprocess.check_output(argv)))

    onsave = (_SCRIPTS / "onsave", "export", checkpoint, dest)
    peer = "accelerate merge-weights"
    whole = interleave(
        {
            "whole process": process(*onsave),
            "whole process, only a --base config": process(*onsave, "--base", run / "base"),
            "whole process, cast to bfloat16": process(*onsave, "--dtype", "bfloat16"),
            peer: process(_SCRIPTS / "accelerate", "merge-weights", shards, dest),
        }
    )
    work = interleave(
        {
            "imports excluded": call(hashes=False),
            "imports excluded, with sha256": call(),
            "imports excluded, cast to bfloat16": call(hashes=False, dtype="bfloat16"),
            "cp": with_cleanup(lambda: seconds(lambda: subprocess.run(["cp", "-r", shards, dest], check=True))),
        }
    )
    shutil.rmtree(run)

    rows = []
    (peer_times, peer_peaks), copy_times = zip(*whole.pop(peer), strict=True), work.pop("cp")
    for name, samples in whole.items():
        times, peaks = zip(*samples, strict=True)
        rows.append(Row(f"Export of {size}, {name}", "s", times, peer, peer_times, "at most 0.5" if scale > 1 else ""))
        rows.append(Row(f"Export of {size}, {name}: peak memory", "MiB", peaks, peer, peer_peaks, "under 800 MiB"))
    return rows + [Row(f"Export of {size}, {name}", "s", work[name], "cp", copy_times, "at most 2") for name in work]


def _write_checkpoint(run: str, scale: str) -> None:
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.fsdp import fully_shard

    from onsave.checkpoints.export.template import write_template

    torch.distributed.init_process_group("gloo")
    layers = round(int(scale) * 0.4e9 / _LAYER_BYTES) - 1  # the embeddings are as large as a layer
    config = transformers.LlamaConfig(num_hidden_layers=layers, **_SIZES)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (RANKS,)))
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().uniform_(-1, 1)
    dcp.save({"model": model.state_dict()}, checkpoint_id=Path(run, "checkpoint-1", "pytorch_model_fsdp_0"))
    if torch.distributed.get_rank() == 0:
        write_template(Path(run, "_onsave", "template"), model, None)
        config.save_pretrained(Path(run, "base"))
    torch.distributed.destroy_process_group()


def _time_export(checkpoint: str, dest: str, template: str, options: str) -> None:
    from onsave.checkpoints.export import export

    if "dtype" in options:
        import torch  # noqa: F401 (a cast needs it, and its import is not timed)

    print(seconds(lambda: export(Path(checkpoint), Path(dest), base=Path(template), **json.loads(options))))


if __name__ == "__main__":
    {"write": _write_checkpoint, "time": _time_export}[sys.argv[1]](*sys.argv[2:])
