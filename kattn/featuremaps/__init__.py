"""Feature maps for any kernel, in the manner of scikit-learn."""
