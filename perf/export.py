"""Export of FSDP shards, compared with `accelerate merge-weights` and `cp`, and the memory that an average takes."""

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
_ONLY_BASE = "whole process, only a --base config"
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

    timed = [sys.executable, "-m", "perf.export", "time", checkpoint, dest, template]
    onsave = (_SCRIPTS / "onsave", "export", checkpoint, dest)
    peer = "accelerate merge-weights"
    whole = interleave(
        {
            "whole process": process(*onsave),
            _ONLY_BASE: process(*onsave, "--base", run / "base"),
            "whole process, cast to bfloat16": process(*onsave, "--dtype", "bfloat16"),
            peer: process(_SCRIPTS / "accelerate", "merge-weights", shards, dest),
            "cp": process("cp", "-r", shards, dest),
        }
    )
    work = interleave({"imports excluded, with sha256": with_cleanup(lambda: float(subprocess.check_output(timed)))})
    one_tensor = [run / name for name in ("a", "b")]
    subprocess.run([sys.executable, "-m", "perf.export", "write-one-tensor", str(scale), *one_tensor], check=True)
    averages = interleave(
        {
            f"Average of 2 x {size} of shards": process(*onsave[:2], checkpoint, checkpoint, dest),
            f"Average of 2 x {scale / 10:.1f} GB in one tensor": process(*onsave[:2], *one_tensor, dest),
            "torch": process(sys.executable, "-m", "perf.export", "average-in-memory", dest, *one_tensor),
        },
        rounds=1,  # only the memory is measured
    )
    shutil.rmtree(run)

    def times(name: str) -> list[float]:
        return [time for time, _ in whole[name]]

    def peaks(name: str) -> list[float]:
        return [peak for _, peak in (whole | averages)[name]]

    def at_4_gb(target: str) -> str:
        return target if scale > 1 else ""

    rows = []
    for name in [name for name in whole if name not in (peer, "cp")]:
        title, limit = f"Export of {size}, {name}", 0.4 if name == _ONLY_BASE else 0.5
        rows.append(Row(title, "s", times(name), peer, times(peer), at_4_gb(f"at most {limit}")))
        if name == "whole process":
            rows.append(Row(title, "s", times(name), "cp", times("cp"), at_4_gb("at most 2")))
        if name == _ONLY_BASE:
            rows.append(Row(title, "s", times(name), "cp", times("cp"), at_4_gb("at most 1.5")))
        rows.append(Row(f"{title}: peak memory", "MiB", peaks(name), peer, peaks(peer), "under 800 MiB"))
    rows += [Row(f"Export of {size}, {name}", "s", work[name], "cp", times("cp"), "at most 2") for name in work]
    peers = [(f"{peer}, of one", peaks(peer)), ("load_file and torch.mean", peaks("torch"))]
    return rows + [
        Row(f"{name}: peak memory", "MiB", peaks(name), *other, "under 800 MiB")
        for name, other in zip(averages, peers, strict=False)
    ]


def _write_checkpoint(run: str, scale: str) -> None:
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from torch.distributed.fsdp import fully_shard

    from onsave.export.template import write_template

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


def _write_one_tensor(scale: str, *folders: str) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    for value, folder in enumerate(map(Path, folders)):
        folder.mkdir()
        (folder / "config.json").write_text('{"dtype": "float32"}')
        save_file({"weight": np.full(int(scale) * 25_000_000, value, np.float32)}, folder / "model.safetensors")


def _average_in_memory(dest: str, *folders: str) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    Path(dest).mkdir()
    tensors = [load_file(Path(folder, "model.safetensors"))["weight"] for folder in folders]
    save_file({"weight": torch.stack(tensors).mean(0)}, Path(dest, "model.safetensors"))


def _time_export(checkpoint: str, dest: str, template: str) -> None:
    from onsave.export.model import export

    print(seconds(lambda: export(Path(checkpoint), Path(dest), base=Path(template))))


if __name__ == "__main__":
    {
        "write": _write_checkpoint,
        "write-one-tensor": _write_one_tensor,
        "average-in-memory": _average_in_memory,
        "time": _time_export,
    }[sys.argv[1]](*sys.argv[2:])
