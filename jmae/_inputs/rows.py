"""Checks pandas row labels. Rows are never reordered.

pandas would pair rows by label and scikit-learn by position, so the two pairings must agree.
"""

import itertools

from jmae._base.third_party_types import ThirdPartyObject, is_library_instance, is_pandas
from jmae._labels.axes import get_axis_labels, get_axis_names, have_permuted_names
from jmae._labels.matching import (
    are_labels_equal,
    are_reordered,
    describe_mismatch,
    find_first_differences,
    format_labels_at,
    get_levels,
    is_default_index,
    match_label_lists,
    share_labels,
)

type Arguments = dict[str, ThirdPartyObject]


def check_rows(arguments: Arguments) -> None:
    if not any(map(is_pandas, arguments.values())):
        return
    indexes = get_row_labels(arguments)
    if any(index.nlevels > 1 or arguments[name].ndim > 1 for name, index in indexes.items()):
        _check_names({name: arguments[name] for name in indexes})
    if all(map(is_default_index, indexes.values())):
        return
    for (a_name, a), (b_name, b) in itertools.combinations(indexes.items(), 2):
        if a.is_(b):  # The columns of one frame have views of one index.
            continue
        a, b = select_levels(a, b)
        if len(a) != len(b):
            _check_lengths(a_name, a, b_name, b)
        elif not (
            _is_unlabelled_index(a, b) or _is_unlabelled_index(b, a) or are_labels_equal(a, b)
        ):
            hints = _list_hints(a_name, a, b_name, b, arguments)
            raise ValueError(" ".join([_describe_row_mismatch(a_name, a, b_name, b), *hints]))


def check_index_keys(keys: Arguments, arguments: Arguments) -> None:
    """Raises ValueError if an Index in `keys` holds the row labels in a different order."""
    for name, index in get_row_labels(arguments).items():
        for key_name, key in keys.items():
            may_differ = len(key) == len(index) and not key.is_(index)
            if may_differ and _is_misaligned_index(*_select_named_levels(key, index)):
                raise ValueError(
                    f"{_describe_row_mismatch(key_name, key, name, index)} An Index is its own "
                    f"row labels, so take it from {name} after any sorting or filtering. If it is "
                    f"in the order of {name} already, pass {key_name}.to_numpy()."
                )


def get_row_labels(arguments: Arguments) -> Arguments:
    labels_by_name = {
        name: get_axis_labels(value, 0) for name, value in arguments.items() if value is not None
    }
    return {name: labels for name, labels in labels_by_name.items() if labels is not None}


def select_levels(
    a: ThirdPartyObject, b: ThirdPartyObject
) -> tuple[ThirdPartyObject, ThirdPartyObject]:
    """Replaces a MultiIndex that is paired with a flat index by a level that identifies rows.

    If it has no such level, `a` and `b` are returned unchanged.
    """
    if a.nlevels > 1 and b.nlevels == 1:
        return _select_level(a, b), b
    return (a, _select_level(b, a)) if a.nlevels == 1 and b.nlevels > 1 else (a, b)


def _select_level(index: ThirdPartyObject, flat_index: ThirdPartyObject) -> ThirdPartyObject:
    level_number = _find_level(index, flat_index)
    return index if level_number is None else index.get_level_values(level_number)


def _find_level(index: ThirdPartyObject, flat_index: ThirdPartyObject) -> int | None:
    """Returns the number of a level that has no duplicates and overlaps `flat_index`, or None.

    A level with the same name has priority, and then one with equal labels.
    """
    candidates = {}
    for level_number, size in enumerate(index.levshape):
        if size + 1 >= len(index):  # A smaller level has duplicates, even if one label is missing.
            level = index.get_level_values(level_number)
            if level.is_unique and _share_rows(flat_index, level):
                candidates[level_number] = level
    same_name_numbers = [
        x
        for x, level in candidates.items()
        if flat_index.name is not None and level.name == flat_index.name
    ]
    level_numbers = same_name_numbers or list(candidates)
    equal_numbers = (x for x in level_numbers if are_labels_equal(candidates[x], flat_index))
    reordered_numbers = (x for x in level_numbers if are_reordered([candidates[x]], [flat_index]))
    return next(itertools.chain(equal_numbers, reordered_numbers, level_numbers), None)


def _share_rows(a: ThirdPartyObject, b: ThirdPartyObject) -> bool:
    if is_default_index(a) and b.nlevels == 1:  # pandas needs no hash table for a range.
        return bool((a.get_indexer(b) >= 0).any())
    return share_labels(get_levels(a), get_levels(b))


def _is_unlabelled_index(index: ThirdPartyObject, other: ThirdPartyObject) -> bool:
    """Returns whether `index` is a default index whose integers are not labels in `other`.

    A filter that keeps the first rows also leaves a default index, so that alone doesn't show that
    the rows are unlabelled.
    """
    if not is_default_index(index):
        return False
    return is_default_index(other) or other.nlevels > 1 or not _share_rows(index, other)


def _check_names(arguments: Arguments) -> None:
    for (a_name, a), (b_name, b) in itertools.combinations(arguments.items(), 2):
        if have_permuted_names(a, b):
            raise ValueError(
                f"{a_name} has the axis and level names {get_axis_names(a)}, but {b_name} has "
                f"them in other positions: {get_axis_names(b)}. Give both one layout, with "
                "transpose or reorder_levels."
            )


def _check_lengths(a_name: str, a: ThirdPartyObject, b_name: str, b: ThirdPartyObject) -> None:
    """Raises ValueError for overlapping row indexes of different lengths.

    A single row may broadcast. Indexes that share no labels are left to the shape check.
    """
    may_broadcast = 1 in (len(a), len(b)) and (a_name, b_name) != ("preds", "target")
    if may_broadcast or (is_default_index(a) and is_default_index(b)) or not _share_rows(a, b):
        return
    mismatch = describe_mismatch({a_name: get_levels(a), b_name: get_levels(b)})
    raise ValueError(
        f"{a_name} has {len(a)} rows and {b_name} has {len(b)}: {mismatch}. Select the same rows "
        "of both."
    )


def _describe_row_mismatch(
    a_name: str, a: ThirdPartyObject, b_name: str, b: ThirdPartyObject
) -> str:
    indices = find_first_differences(a, b)
    return (
        f"The row index of {a_name} has {format_labels_at(get_levels(a), indices)} where that of "
        f"{b_name} has {format_labels_at(get_levels(b), indices)}."
    )


def _list_hints(
    a_name: str, a: ThirdPartyObject, b_name: str, b: ThirdPartyObject, arguments: Arguments
) -> list[str]:
    """Lists each fix with its condition, since the labels don't show which one applies."""
    hints = [f"If the rows are in the same order, pass {b_name}.to_numpy() to pair by position."]
    if not (is_pandas(arguments[a_name]) and is_pandas(arguments[b_name])):
        return hints
    source_name, reference_name = (b_name, a_name)
    if arguments[a_name].index.nlevels > a.nlevels:
        source_name, reference_name = a_name, b_name
    index, reference_index = arguments[source_name].index, arguments[reference_name].index
    if match_label_lists(get_levels(a), get_levels(b)).order is not None:
        if index.nlevels > reference_index.nlevels:
            other_levels = sorted(set(range(index.nlevels)) - {_find_level(index, reference_index)})
            source_name = f"{source_name}.droplevel({other_levels})"
        hints.append(
            "If equal labels mean the same row, pass "
            f"{source_name}.reindex({reference_name}.index) to pair by label."
        )
    for name, dates, periods in ((a_name, a, b), (b_name, b, a)):
        has_dates = is_library_instance(dates, "pandas", "DatetimeIndex")
        if has_dates and is_library_instance(periods, "pandas", "PeriodIndex"):
            hints.append(
                f"A date never equals a period: to compare the labels, pass "
                f"{name}.to_period({periods.freqstr!r})."
            )
    return hints


def _select_named_levels(
    key: ThirdPartyObject, index: ThirdPartyObject
) -> tuple[ThirdPartyObject, ThirdPartyObject]:
    """Returns the levels of `key` and `index` whose names are in both.

    A key from `get_level_values` or `swaplevel` keeps the names of the index's levels.
    """
    if key.nlevels == index.nlevels == 1:
        return key, index
    names = [name for name in key.names if name is not None and name in index.names]
    are_unique = all(list(x.names).count(name) == 1 for x in (key, index) for name in names)
    if key.names == index.names or not (names and are_unique):
        return key, index

    def select_shared_levels(source: ThirdPartyObject) -> ThirdPartyObject:
        levels = [source.get_level_values(list(source.names).index(name)) for name in names]
        return levels[0] if len(levels) == 1 else type(source).from_arrays(levels)

    return select_shared_levels(key), select_shared_levels(index)


def _is_misaligned_index(key: ThirdPartyObject, index: ThirdPartyObject) -> bool:
    """Returns whether `key` holds the row labels of `index` in different positions.

    A key that is derived from the rows, such as `index.month`, also differs from them. So `key`
    counts as row labels only if it is a permutation of `index`, or if both have unique labels and
    the same names, and they overlap.
    """
    dtype_kinds = ([level.dtype.kind for level in getattr(x, "levels", [x])] for x in (key, index))
    if next(dtype_kinds) != next(dtype_kinds):
        return False
    if not (indices := find_first_differences(key, index)):
        return False
    key_levels, levels = get_levels(key), get_levels(index)
    if (
        key.names == index.names
        and not is_default_index(index)
        and key.is_unique
        and index.is_unique
    ):
        return share_labels(levels, key_levels)
    # A permutation has every label, so a search for a few is a fast first test.
    may_be_permutation = share_labels(get_levels(index[indices]), key_levels)
    return may_be_permutation and are_reordered(levels, key_levels)
