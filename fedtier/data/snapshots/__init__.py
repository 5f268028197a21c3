"""A device's log as it was when a run began: sorted, compressed, and read only where it is needed."""
