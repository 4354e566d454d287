"""Render with Helm, submit, watch and diagnose."""
