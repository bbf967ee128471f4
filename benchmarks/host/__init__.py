"""Speed and memory of the host platform."""
