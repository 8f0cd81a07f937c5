"""The factor that widens a percentile interval to its nominal coverage.

With n clusters, the replicates' variance is too small by the factor (n - 1) / n, and is itself an
estimate with n - 1 degrees of freedom. So each bound's distance from the estimate is multiplied by

    t(n - 1) / z * sqrt(n / (n - 1))

where t and z are the quantiles of Student's and the normal distribution at that confidence.
A replicate is a weighted mean of the clusters, so it is at most sqrt(n * (n - 1)) standard errors
from the estimate (Samuelson's inequality). z is capped at that value, which matters for n <= 3.
"""

import functools

import numpy as np
from jax import Array

from jmae._base.arrays import HostArray, get_array_namespace

# Values of 1 / (n - 1), from n = inf to n = 2. The factor's logarithm is almost
# linear in that variable, so it is interpolated between these values.
_INVERSE_DEGREES_OF_FREEDOM = np.linspace(0, 1, 257)


def compute_expansion_factor(relative_counts: Array, confidence: float) -> Array:
    """Returns the expansion factor for each result element.

    Args:
        relative_counts: The replicates' counts, on axis 0, divided by the estimate's count.
        confidence: The confidence level, between 0 and 1.
    """
    xp, dtype = get_array_namespace(relative_counts), relative_counts.dtype
    # A draw has mean and variance 1. For clusters of weights w, this is therefore an estimate of
    # sum(w**2) / sum(w)**2, the inverse of Kish's effective sample size. n is at least 2.
    inverse_cluster_count = xp.minimum(xp.square(relative_counts - 1).mean(0), 0.5)
    log_factor = xp.interp(
        inverse_cluster_count / (1 - inverse_cluster_count),
        _INVERSE_DEGREES_OF_FREEDOM.astype(dtype),
        _tabulate_log_factors(confidence).astype(dtype),
    )
    factor: Array = xp.exp(log_factor).astype(dtype)
    return factor


@functools.lru_cache
def _tabulate_log_factors(confidence: float) -> HostArray:
    """Computes the table with SciPy, as JAX has no quantile function for Student's t."""
    from scipy import special  # Imported here to keep it out of `import jmae`.

    tail_probability, n = (1 - confidence) / 2, 1 + 1 / _INVERSE_DEGREES_OF_FREEDOM[1:]
    t = -special.stdtrit(n - 1, tail_probability)
    z = np.minimum(-special.ndtri(tail_probability), np.sqrt(n * (n - 1)))
    log_factors: HostArray = np.log(np.r_[1, t / z * np.sqrt(n / (n - 1))])
    return log_factors
