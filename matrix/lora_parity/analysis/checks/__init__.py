"""One file for each check. `core.checks` lists them, and says what such a file holds."""
