"""Checks a whole site over a range of hours, and keeps what it verified in an index."""
