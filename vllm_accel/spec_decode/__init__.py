"""Speculative decoding: its methods, their drafts, and the states that they take."""
