"""Thin commands. Each imports what it needs when it runs, so that help and errors come at once."""
