"""Checking GPU code with no GPU."""
