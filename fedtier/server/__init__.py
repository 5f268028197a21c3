"""The central server: greedy aggregation, and the files of a run."""
