"""Faster forms of the operations that training spends its time in."""
