"""The engines for cases with images. Each extends the engine of the same name in `engines`.

A run on text alone imports nothing of this package, so its records don't depend on it.
"""
