"""What every simulated card has: its own memory, streams, graphs and collectives."""
