"""Generating text from a causal language model."""
