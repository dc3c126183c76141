"""Polygons and masks, as pure functions."""
