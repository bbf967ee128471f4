"""Decides about an engine: facts are read, the planner makes a plan, and the plan is applied."""
