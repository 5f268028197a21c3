"""Which rows are for the test, which are public, and which belong to each device."""
