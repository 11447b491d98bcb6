"""Pure functions from records to findings, causes and boundaries. Nothing here starts an engine."""
