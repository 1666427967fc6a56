"""The jobs behind `steadyrun train`. They reach the runner through its public API alone."""
