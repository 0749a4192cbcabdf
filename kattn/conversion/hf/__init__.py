"""Replacing attention in HuggingFace models."""
