"""From a benchmark and a revision to a job, and from the job's output to scores.

Before training, `resolve` completes the recipe's entries from the `catalogue`, and `checks` looks for mistakes.
For each revision, `job` builds a job. It runs the user's command, `run_harness` or `run_function`, and writes a
file that `result` reads. Inside the job, `model_folder` puts the revision on disk, and `server` runs `vllm` or the
user's server for it. `items` keeps a job's answers, and `comparison` pairs those of two jobs, with `significance`.
"""
