"""What a server's command serves, and how this machine can run it."""
