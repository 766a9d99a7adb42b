"""Sweeps: many runs from one file, on this machine or on a Slurm cluster.

`sweep_file.py` and `parameters.py` read a W&B sweep file. `search.py` chooses the settings to try,
and `planned_runs.py` finds each one's folder. `training.py` then has a launcher (`local.py` or
`slurm.py`) start a job for each run that is not done. There is no server: the run folders are all
that a sweep remembers, so it can be stopped, started again, or shared by several workers.
"""
