"""Random seeds, threads and the processor."""
