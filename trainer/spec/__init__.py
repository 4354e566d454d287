"""The job file: its shared sections, loading, overrides, and the files that it names."""
