"""Reads the command of a server from the forms in which users keep it. Nothing is ever given to a shell."""
