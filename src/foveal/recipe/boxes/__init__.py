"""What the tasks that find boxes share: the detector, its crops, its losses and its plan."""
