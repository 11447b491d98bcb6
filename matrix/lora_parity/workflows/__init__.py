"""Holds the tool's jobs, such as `run` and `fix`. Only this package joins measuring, judging and reporting."""
