"""Mixed work on a real cluster amid faults, judged by what the outside world saw. Start at `run.py`."""
