"""True and predicted labels to counts that add up, and those to scores."""
