"""The comparisons of `evidence.py`. Each takes a `Trial`, and returns its figures by arm and by name."""
