"""Pure functions from a finding and the records behind it to its cause."""
