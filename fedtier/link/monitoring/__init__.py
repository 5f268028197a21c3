"""What a deployed node reports of its own work."""
