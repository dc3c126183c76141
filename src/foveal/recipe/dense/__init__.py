"""What the tasks that label every pixel share in training."""
