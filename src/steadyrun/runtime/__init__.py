"""Devices, ranks, and how the ranks share a model."""
