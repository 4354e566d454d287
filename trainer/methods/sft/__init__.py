"""Supervised fine-tuning."""

METHODS = {"sft": ("settings:SftJob", "method:Sft")}
