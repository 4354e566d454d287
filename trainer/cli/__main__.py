"""Run the `rlk` command as `python -m trainer.cli`."""

from trainer.cli.app import main

main()
