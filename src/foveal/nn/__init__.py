"""Blocks that tasks share."""
