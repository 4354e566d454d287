"""Readers of users' data files."""
