"""Steering through the run folder: commands, the journal, the lock and status. No torch."""
