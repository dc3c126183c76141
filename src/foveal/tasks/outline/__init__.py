"""From a box to an editable polygon."""
