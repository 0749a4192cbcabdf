"""The primitives that every method is built from."""
