"""Batches as a function of a position in the data, so that a resume replays nothing."""
