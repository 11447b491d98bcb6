"""Runs inside each environment. Imports only the standard library and the engine under test."""
