"""Finds out why two sides differ."""
