"""The vendors' real software with only the hardware faked."""
