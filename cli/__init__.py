"""The commands of `run.py` and `quickstep`."""
