"""Checks and decisions that run before the model loads."""
