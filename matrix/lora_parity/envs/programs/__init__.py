"""Locks and installs what an engine needs that is not a Python package: its server, and the converters for its files.

Both are kept in the cache beside the venv or image, which a container mounts. So all releases of a server share one
venv or image, and no runtime has to know how they are installed.
"""
