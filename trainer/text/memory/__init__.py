"""The planner, and its estimates of a job's memory, time and disk. None of this needs torch."""
