"""What several methods share: projections, k-means, landmarks, solves."""
