"""Point clouds: their files, their poses and their geometry."""
