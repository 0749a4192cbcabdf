"""The ingredients of kernel approximation: random projections, landmarks and solves."""
