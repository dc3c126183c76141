"""Images and a network to labels, and labels to files. Nothing here needs PyTorch."""
