"""Image to class."""
