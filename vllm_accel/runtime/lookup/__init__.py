"""Opt-in changes to what a draft proposes. The target verifies as ever, so output is the same."""
