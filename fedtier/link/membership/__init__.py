"""Who takes part in a deployed run, and who has its final model."""
