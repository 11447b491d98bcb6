"""The kinds of kernels that an engine can compute with, and the choice among them."""
