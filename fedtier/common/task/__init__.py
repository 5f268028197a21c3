"""What is to be learnt: the task, its rows, their schema, and how they are sampled."""
