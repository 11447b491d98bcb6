"""What `bisect` and `isolate` share."""
