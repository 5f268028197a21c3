"""What the files of a RUN say, for people. Nothing here takes part in a run."""
