"""Runs inside each environment. Imports only the standard library, the engine under test and what that requires."""
