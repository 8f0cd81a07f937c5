"""The public functions and `Metric`, each in the module of the same name."""
