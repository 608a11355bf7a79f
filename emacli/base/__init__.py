"""Errors, limits and words that every other part uses."""
