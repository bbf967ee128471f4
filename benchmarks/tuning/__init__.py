"""What the watch costs, how long calibrate takes, and how well tune chooses."""
