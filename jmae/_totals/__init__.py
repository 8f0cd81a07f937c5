"""State arithmetic in NumPy or JAX: addition, reduction and the detection of double counts."""
