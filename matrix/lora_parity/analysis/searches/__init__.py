"""The searches behind `bisect` and `isolate`. They know only an oracle that they are handed."""
