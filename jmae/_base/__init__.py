"""Utilities that all the other subpackages share."""
