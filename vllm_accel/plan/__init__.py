"""Everything that we decide about an engine. Start with `planner.py`."""
