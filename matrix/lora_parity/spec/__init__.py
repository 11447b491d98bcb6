"""Reads the user's files (specs, cases and lists of packages) into validated values, without using the network."""
