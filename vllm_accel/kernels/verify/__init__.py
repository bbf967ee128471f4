"""Attention for a few query tokens a request over a long paged context."""
