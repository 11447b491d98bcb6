"""Holds the searches behind `bisect` and `isolate`. They measure only through an oracle that they are handed."""
