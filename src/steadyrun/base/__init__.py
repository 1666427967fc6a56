"""Plumbing that every layer uses. Imports no torch."""
