"""Finds where a request's last tokens stood before, on the device."""
