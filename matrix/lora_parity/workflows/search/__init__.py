"""What `bisect` and `isolate` share: measuring runs, telling whether they differ, and searching a package's history."""
