"""The primitives in plain PyTorch. They take any call, on any device."""
