"""A training script in the shape of open-r1's: its own config fields, trl's parser, and `get_callbacks`."""

import os
import signal
from dataclasses import dataclass, field

import datasets
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from onsave import get_callbacks


@dataclass
class SFTConfig(trl.SFTConfig):
    callbacks: list[str] = field(default_factory=list)
    benchmarks: list[str] = field(default_factory=list)
    hub_model_revision: str = "main"
    overwrite_hub_revision: bool = False


class KillAtStep(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if str(state.global_step) == os.environ.get("KILL_AT_STEP"):
            os.kill(os.getpid(), signal.SIGKILL)


def main(script_args, training_args, model_args):
    set_seed(training_args.seed)
    trainer = trl.SFTTrainer(
        model=AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path),
        args=training_args,
        train_dataset=datasets.load_dataset(script_args.dataset_name, split="train"),
        processing_class=AutoTokenizer.from_pretrained(model_args.model_name_or_path),
        callbacks=[*get_callbacks(training_args, model_args), KillAtStep()],
    )
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model(training_args.output_dir)


if __name__ == "__main__":
    main(*trl.TrlParser((trl.ScriptArguments, SFTConfig, trl.ModelConfig)).parse_args_and_config())
