"""Reads a Metric's input arrays from keyword arguments, for the NNX and CLU metrics."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from jmae._base.batch import Inputs
from jmae._state.state import State

_WEIGHT_SYNONYMS = ("sample_weight", "sample_weights", "weight")


class _MetricProtocol(Protocol):
    """The members of `Metric` that `Keywords` uses. Importing `Metric` would be circular."""

    @property
    def groups(self) -> object: ...
    def update(self, state: State, preds: object, target: object) -> State: ...
    def _with_keywords(self, *keywords: Any) -> object: ...


@dataclasses.dataclass(frozen=True)
class Keywords[MetricT: _MetricProtocol]:
    """A Metric, and the keyword of each of its input arrays. A keyword of None ignores the array.

    `mask` and `weights` are optional under their default keywords. Any other keyword is required,
    so that a typo can't silently drop an array.
    """

    metric: MetricT
    preds: str = "preds"
    target: str = "target"
    mask: str | None = "mask"
    weights: str | None = "weights"
    groups: str = "groups"

    def __reduce__(self) -> tuple[Any, ...]:
        """Reduces to a method of `self.metric`, so that a pickle names no private module."""
        keywords = tuple(getattr(self, name) for name in Inputs._fields)
        return self.metric._with_keywords, keywords

    def update_state(self, state: State, kwargs: Mapping[str, Any]) -> State:
        """Adds the batch in `kwargs` to `state`, ignoring the keywords of other metrics."""
        arrays = {name: self._get_array(name, kwargs) for name in Inputs._fields}
        if self.weights is not None and arrays["weights"] is None:
            self._reject_weight_synonyms(kwargs)
        arrays["mask"] = _convert_mask_to_booleans(arrays["mask"])
        return self.metric.update(state, **arrays)

    def _get_array(self, name: str, kwargs: Mapping[str, Any]) -> Any:
        keyword = getattr(self, name)
        # If `self.metric` has no groups, any groups in `kwargs` belong to another metric.
        if keyword is None or (name == "groups" and self.metric.groups is None):
            return None
        is_optional = name in ("mask", "weights") and keyword == name
        if kwargs.get(keyword) is None and not is_optional:
            raise TypeError(
                f"The metric reads {name} from the keyword {keyword!r}, but got only "
                f"{sorted(kwargs)}. Pass {keyword}=, or configure the metric with "
                f"{name}='its_name'."
            )
        return kwargs.get(keyword)

    def _reject_weight_synonyms(self, kwargs: Mapping[str, Any]) -> None:
        used_keywords = {getattr(self, name) for name in Inputs._fields}
        for keyword in _WEIGHT_SYNONYMS:
            if keyword not in used_keywords and kwargs.get(keyword) is not None:
                raise TypeError(
                    f"The metric reads weights from the keyword 'weights', but got {keyword!r}. "
                    f"Configure it with weights={keyword!r}, or with weights=None to ignore "
                    f"{keyword!r}."
                )


def _convert_mask_to_booleans(mask: Any) -> Any:
    """Treats any nonzero value as True, as the other metrics of NNX and CLU do."""
    if isinstance(mask, list | tuple):
        mask = np.asarray(mask)
    return mask.astype(bool) if hasattr(mask, "__array_namespace__") else mask
