"""Whole jobs, one to a file. They alone join measuring, judging and reporting."""
