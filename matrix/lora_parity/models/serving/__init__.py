"""Tells from files and a command alone where a server will not answer as the trainer did."""
