"""Rounds over a Flower Grid, and the adapters for Flower's own clients and strategies."""
