"""Makes a target hand over aux hidden states."""
