"""What the readers of the label formats share."""
