"""Spec and case files, read into validated, frozen values."""
