"""A simulation on Flower's Simulation Engine or on SuperNodes."""
