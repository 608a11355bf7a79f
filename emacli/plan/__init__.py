"""Decides everything before any arithmetic: the coefficients, each tensor's action, and the output's layout."""
