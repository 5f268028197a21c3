"""Sources of rows, and their division among devices."""
