"""Image to the class of each pixel."""
