"""Runs engines on the nodes of a Ray cluster, which share no file. Records are stored by the driver alone."""
