"""Runs the checks on a cell, and works out what their findings add up to."""
