"""What runs inside an engine while it serves."""
