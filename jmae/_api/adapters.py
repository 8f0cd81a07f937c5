"""Validates the constructor arguments that the NNX and CLU metrics share."""

from typing import Any

from jmae._api.keywords import Keywords
from jmae._api.metric import Metric, get_single_state_class
from jmae._base.batch import Inputs
from jmae._base.errors import SINGLE_CALL_HINT, describe_value


def make_adapter_keywords(
    num_outputs: int | tuple[int, ...] | Metric, settings: dict[str, Any]
) -> Keywords[Metric]:
    """Splits `settings` into the keywords of the input arrays and the arguments of a `Metric`."""
    keywords = {name: settings.pop(name) for name in Inputs._fields if name in settings}
    for name, keyword in keywords.items():
        if not isinstance(keyword, str | None):
            raise TypeError(
                f"{name} must be the name of a keyword, but is {describe_value(keyword)}. "
                f"{SINGLE_CALL_HINT}"
            )
    if not isinstance(num_outputs, Metric):
        metric = Metric(num_outputs, groups=settings.pop("num_groups", None), **settings)
    elif settings:
        raise TypeError(
            f"With a Metric as num_outputs, no other setting is accepted, but got {settings}. "
            "Pass those to jmae.Metric, where num_groups is called groups."
        )
    else:
        metric = num_outputs
    get_single_state_class(metric)  # Rejects a tuple of statistics.
    if keywords.get("groups", "groups") != "groups" and metric.groups is None:
        raise ValueError(
            f"groups={keywords['groups']!r} names the keyword of the group ids, but the metric has "
            "no groups. Pass num_groups, or a Metric that has groups."
        )
    return Keywords(metric, **keywords)
