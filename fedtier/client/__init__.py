"""The device: local training, self-validation and a sparse update."""
