"""Block drafts: DFlash and DSpark."""
