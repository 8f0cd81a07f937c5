"""A state's metadata: its statistic, layout and settings.

`StateMetadata` is static data of the state's class. `State` itself has `DEFAULT_METADATA`: an MAE
with no axis names or settings.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jmae._base import statistics
from jmae._base.arguments import Axes, Options
from jmae._state.layout import UNNAMED_LAYOUT, Layout


class Settings(NamedTuple):
    """The options of a `Metric` that affect its results. None means unset.

    Pickles depend on the order of the fields, and exported functions on their names.
    """

    output_axes: Axes | None = None
    skip_missing: bool | None = None
    period: float | None = None


NO_SETTINGS = Settings()


class StateMetadata(NamedTuple):
    """The static data that is needed to interpret a state's arrays."""

    statistic: str = statistics.DEFAULT_STATISTIC
    layout: Layout = UNNAMED_LAYOUT
    settings: Settings = NO_SETTINGS

    def resolve_options(self, options: Options) -> Options:
        """Combines `options` with the state's statistic and settings.

        Args:
            options: The options passed to `update`. None means unset.

        Returns:
            `options` with `self.statistic` and each non-None field of `self.settings`.

        Raises:
            ValueError: If `options` and `self.settings` set a field to different values.
        """
        fields: dict[str, Any] = options._asdict() | {"statistic": self.statistic}
        for name, setting in self.settings._asdict().items():
            if setting is not None and fields[name] not in (None, setting):
                raise ValueError(
                    f"{name}={fields[name]} contradicts the state, which has {name}={setting}. "
                    f"Omit {name}, or create the state from a Metric with {name}={fields[name]}."
                )
            fields[name] = fields[name] if setting is None else setting
        return Options(**fields)

    def drop_axes(self, axes: Axes, rank: int) -> "StateMetadata":
        """Returns the metadata that remains when `axes` of a state of `rank` are removed."""
        settings, output_axes = self.settings, self.settings.output_axes or ()
        # `output_axes` numbers the data's axes. In the state, they are the trailing axes.
        state_axes = range(rank - len(output_axes), rank)
        if any(state_axis in axes for state_axis in state_axes):
            retained_axes = tuple(
                data_axis
                for state_axis, data_axis in zip(state_axes, output_axes, strict=True)
                if state_axis not in axes
            )
            settings = settings._replace(output_axes=retained_axes or None)
        return StateMetadata(self.statistic, self.layout.drop_axes(axes, rank), settings)

    @property
    def residue_key(self) -> str:
        """The name of a state's third field. Checkpoints omit the class but compare field names."""
        if (self.statistic, self.layout) == (statistics.DEFAULT_STATISTIC, UNNAMED_LAYOUT):
            return "residue"
        names = [name for name, _ in self.layout.axes if isinstance(name, str)]
        sanitized_names = [re.sub(r"[^A-Za-z0-9]", "", name)[:16] for name in names]
        digest = [] if self.layout is UNNAMED_LAYOUT else [self.layout.digest]
        return "_".join(["residue", self.statistic, *filter(None, sanitized_names), *digest])

    @property
    def type_name(self) -> str:
        """The name of the state's class, such as "State[rmse, store: 2, period=360.0]"."""
        settings = self.settings._asdict()
        fields = [self.statistic]
        fields += [f"{name}: {len(labels)}" for name, labels in self.layout.axes]
        fields += [f"{name}={value}" for name, value in settings.items() if value is not None]
        return f"State[{', '.join(fields)}]"


DEFAULT_METADATA = StateMetadata()


def merge_metadata(metadata_per_state: Sequence[StateMetadata], layout: Layout) -> StateMetadata:
    """Returns the metadata of a sum of states, whose layout is `layout`.

    Raises:
        ValueError: If the states have different statistics or periods.
    """
    statistic_names = list(dict.fromkeys(metadata.statistic for metadata in metadata_per_state))
    if len(statistic_names) > 1:
        raise ValueError(
            f"Can't merge states of different statistics: {statistic_names}. Merge the states of "
            "each statistic separately. A checkpoint that was restored with no template is treated "
            "as an MAE."
        )
    periods = {metadata.settings.period for metadata in metadata_per_state}
    distinct_periods = sorted(period for period in periods if period is not None)
    if len(distinct_periods) > 1:
        raise ValueError(
            f"Can't merge states of different periods: {distinct_periods}. Create all the states "
            "with the same period."
        )

    reference = next(
        (metadata for metadata in metadata_per_state if metadata.settings != NO_SETTINGS),
        metadata_per_state[0],
    )
    settings = reference.settings._replace(period=distinct_periods[0] if distinct_periods else None)
    if settings.output_axes and reference.layout.has_named_outputs:
        # `layout` may have the output axes in another order than `reference.layout`.
        names = [axis.name for axis in reference.layout.outputs]
        data_axis_by_name = dict(zip(names, settings.output_axes, strict=False))
        if data_axis_by_name.keys() == {axis.name for axis in layout.outputs}:
            output_axes = tuple(data_axis_by_name[axis.name] for axis in layout.outputs)
            settings = settings._replace(output_axes=output_axes)
    return StateMetadata(statistic_names[0], layout, settings)
