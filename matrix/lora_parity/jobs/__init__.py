"""Whole jobs: the only place that joins the side that acts to the side that judges."""
