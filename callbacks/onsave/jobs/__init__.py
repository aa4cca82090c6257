"""Runs a command as a job: on this machine, on Slurm or on Ray.

Outside the job, a `Scheduler` (job.py) stores a `Job` in the job's folder (folder.py) and submits runner.py.
Inside the job, the runner has an `Allocation` (allocation.py) start a launcher (launchers.py) on each node, waits for
them (processes.py), and writes the outcome to the folder, where the scheduler reads it.
"""
