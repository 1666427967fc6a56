"""Hooks that ship with steadyrun."""
