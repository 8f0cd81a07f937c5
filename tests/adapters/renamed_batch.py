"""A batch with every option under non-default keywords, shared by the NNX and CLU tests."""

import jax
from helpers import compute_reference, make_batch_with_all_options

INIT_KWARGS, ARRAYS, STATIC_OPTIONS = make_batch_with_all_options(64)
KEYWORDS = {"preds": "y_hat", "target": "y", "mask": "valid", "weights": "w", "groups": "site"}
RENAMED_ARRAYS = {KEYWORDS[name]: array for name, array in ARRAYS.items()}
EXPECTED_MAE = compute_reference(**ARRAYS, **INIT_KWARGS, **STATIC_OPTIONS)


def split_batch(tree):
    return [
        jax.tree.map(lambda x, row_slice=row_slice: x[row_slice], tree)
        for row_slice in (slice(24), slice(24, None))
    ]
