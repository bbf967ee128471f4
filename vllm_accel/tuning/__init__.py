"""Measuring on the card that is there: the watch on acceptance, calibrate and tune."""
