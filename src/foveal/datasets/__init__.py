"""Labelled images on disk: reading, splitting, checking and converting them."""
