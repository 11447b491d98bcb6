"""Carries out a plan: finds each record in the store, or has the harness make it."""
