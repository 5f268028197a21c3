"""Updates, and how they become few bytes."""
