"""Trains an Eagle3 draft for a model that has none. See docs/models.md."""
