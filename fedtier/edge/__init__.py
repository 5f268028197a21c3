"""The edge: several rounds with its devices for each round of the server."""
