"""The acceptance watch."""
