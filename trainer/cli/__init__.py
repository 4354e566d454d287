"""The `rlk` command: parse, call, display.

Commands import what they need when they run, so that `rlk --help` stays quick.
"""
