"""The batches, devices and dtypes that the tests of `jmae.torch` share."""

import re

import pytest
from helpers import make_normal_array

torch = pytest.importorskip("torch")

CUDA_PARAM = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
parametrize_devices = pytest.mark.parametrize("device", ["cpu", CUDA_PARAM])
BATCHES = [
    (
        make_normal_array(row_count, 3, seed=row_count),
        make_normal_array(row_count, 3, seed=9 + row_count),
    )
    for row_count in (5, 1, 0, 8)
]


def convert_to_tensors(batch):
    return map(torch.tensor, batch)


ALL_DTYPES = sorted({x for x in vars(torch).values() if isinstance(x, torch.dtype)}, key=str)
STORAGE_DTYPES = [x for x in ALL_DTYPES if re.search(r"bits|qu?int|int[1-7]$|_x2", str(x))]
NUMERIC_DTYPES = [x for x in ALL_DTYPES if x not in STORAGE_DTYPES]


def make_sample(dtype):
    """Returns a tensor of one element, and that element as a Python number."""
    value = 3 + 4j if dtype.is_complex else 1 if dtype == torch.bool else 8
    return torch.tensor([value]).to(dtype), value
