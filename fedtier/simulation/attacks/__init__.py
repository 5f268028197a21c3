"""Simulated bad devices and edges."""
