"""Finds the layers that a draft was trained on, by measuring."""
