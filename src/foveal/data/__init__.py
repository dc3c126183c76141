"""Files on disk to one in-memory form: images, labels, splits and checks."""
