"""Training: the reference loop, its accelerator, and the baselines without federation."""
