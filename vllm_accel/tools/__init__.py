"""What the commands do: check, doctor, calibrate, tune and the demo."""
