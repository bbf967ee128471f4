"""Scripts that go beyond the installed commands."""
