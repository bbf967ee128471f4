"""Times backends and draft lengths on the card that is there."""
