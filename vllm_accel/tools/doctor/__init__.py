"""Explains an installation, without serving anything."""
