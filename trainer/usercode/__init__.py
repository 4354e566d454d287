"""The one place that reads, loads, calls, retries and times out users' functions."""
