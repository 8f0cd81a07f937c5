"""Adds a batch to its states: on the host, in dask chunks or on a device."""
