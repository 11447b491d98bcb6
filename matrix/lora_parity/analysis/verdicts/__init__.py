"""What the findings of the checks add up to for one cell."""
