"""Reading a run back: its newest whole checkpoint, its weights, a branch of it."""
