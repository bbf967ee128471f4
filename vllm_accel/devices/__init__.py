"""What a card is, and how it is detected."""
