"""Measurements of speed and memory. Run each as `python -m benchmarks.FOLDER.NAME`."""
