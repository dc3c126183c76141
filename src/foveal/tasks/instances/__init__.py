"""Image to a mask, a class and a score for each object."""
