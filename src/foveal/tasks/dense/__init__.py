"""What `segment` and `instances` share: all but the mask pyramids. It is not a task itself."""
