"""Explains an installation or a configuration, without serving anything."""
