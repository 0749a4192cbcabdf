"""Measuring error, time and memory against exact attention."""
