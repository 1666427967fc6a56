"""One training step: its data, its update, and the state that it changes."""
