"""What the image tasks share in training."""
