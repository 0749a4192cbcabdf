"""Models built on `kattn.Attention`."""
