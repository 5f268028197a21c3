"""A PyTorch module as vectors of weights: its layout, the built-in ones, and the saved file."""
