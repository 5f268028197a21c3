"""From a round's updates to the next model, as a list of steps."""
