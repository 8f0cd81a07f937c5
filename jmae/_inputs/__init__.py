"""Converts the user's arguments to aligned arrays."""
