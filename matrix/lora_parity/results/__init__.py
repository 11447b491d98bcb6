"""Cells, findings and boundaries as values, and the result folder that holds them."""
