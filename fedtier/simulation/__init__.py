"""A whole fleet on one machine, or on a Ray cluster."""
