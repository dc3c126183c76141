"""The one training loop, and all that it needs to lose no work. It knows no task."""
