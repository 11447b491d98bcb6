"""What every other package may use: errors, events, files, the cache, and the tables of what can be added."""
