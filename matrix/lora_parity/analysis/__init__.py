"""Turns records into findings, causes and boundaries. Nothing here starts an engine."""
