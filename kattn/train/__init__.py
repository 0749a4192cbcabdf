"""Training from a config."""
