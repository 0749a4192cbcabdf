"""The attention methods, one a file, and the function that runs them."""
