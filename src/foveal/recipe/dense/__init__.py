"""What the tasks that take images of any size share in training: detect, segment and instances."""
