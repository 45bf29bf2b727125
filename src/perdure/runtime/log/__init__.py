"""Reading, folding and appending to the log of a task."""
