"""The acceptance watch.

It judges in the engine's process, which alone sees every step. The API servers only export.
"""
