"""Implicit language Q-learning (Snell et al., 2022): offline RL from scored text."""

METHODS = {"ilql": ("settings:IlqlJob", "method:Ilql")}
