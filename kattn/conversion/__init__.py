"""Putting a method into a model, and taking it out again."""
