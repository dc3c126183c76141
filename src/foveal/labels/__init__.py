"""The labels of one image, true or predicted, and the geometry of boxes, masks and polygons."""
