"""Eagle3 draft checkpoints: one description for every dialect, and whether it fits a target."""
