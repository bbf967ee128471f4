"""Times whole engine steps on a card."""
