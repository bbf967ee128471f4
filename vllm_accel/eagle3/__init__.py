"""Eagle3: which of the target's layers feed the draft, and capturing their states."""
