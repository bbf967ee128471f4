"""The platform classes, and the choice among them."""
