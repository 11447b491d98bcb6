"""Turns the versions that a spec pins into environments.

`index` and `wheels` find releases and commits. `resolve` makes a lock of them, which fixes every package's version.
The modules in `runtimes` install a lock as a venv or an image, and start the harness there.
"""
