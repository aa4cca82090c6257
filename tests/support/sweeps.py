"""Two-trial sweeps on the test cluster: `python -m tests.support.sweeps WAY OUTPUT_DIR`."""

import os
import sys
from pathlib import Path

from transformers import Trainer

import onsave
from tests.support import tiny
from tests.support.runs import REPO

RATES = [1e-2, 1e-3]
KEYS = {"hub_model_id": REPO, "hub_timeout": 800, "drain_timeout": 800}


def searchable(out):
    data = {"train_dataset": tiny.dataset(), "eval_dataset": tiny.dataset(4)}
    return Trainer(model_init=lambda: tiny.model(), args=tiny.arguments(out), processing_class=tiny.tokenizer(), **data)


def hyperparameter_search(out, tune):
    trainer = searchable(out)
    onsave.attach(trainer, **KEYS)
    space = {"learning_rate": tune.grid_search(RATES)}
    trainer.hyperparameter_search(lambda _: space, n_trials=1, backend="ray", storage_path=f"{out} tune")


def own_trainable(out, tune):
    def trainable(config, output_dir):
        trainer = tiny.trainer(output_dir, learning_rate=config["rate"])  # the same folder for both
        onsave.attach(trainer, **KEYS)
        tune.report({"loss": trainer.train().training_loss})

    wrapped = tune.with_resources(tune.with_parameters(trainable, output_dir=out), {"cpu": 1})
    config = tune.RunConfig(storage_path=f"{out} tune")
    assert not tune.Tuner(wrapped, param_space={"rate": tune.grid_search(RATES)}, run_config=config).fit().errors


if __name__ == "__main__":
    import ray
    from ray import tune

    env = {name: os.environ[name] for name in ("HF_ENDPOINT", "HF_TOKEN", "HF_HOME")}
    ray.init(os.environ["RAY_ADDRESS"], runtime_env={"env_vars": {**env, "PYTHONPATH": str(Path.cwd())}})
    globals()[sys.argv[1]](sys.argv[2], tune)
