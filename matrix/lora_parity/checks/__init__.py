"""Pure functions from two sides' records to findings. One check a file."""
