"""From a benchmark and a revision to a job, and from the job's output to scores."""
