"""Finds where in the model and in the adapter two sides differ."""
