"""Docker and uv venvs behind one Protocol: build a lock, and run the harness in it."""
