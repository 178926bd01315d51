"""Discover the submissions of a class, and retest each one."""
