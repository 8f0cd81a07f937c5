"""The Poisson bootstrap: its draws, its replicates and its confidence intervals."""
