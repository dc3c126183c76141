"""HTTP: the server of a predictor, and the guards and plumbing that the annotator shares with it."""
