"""Random pandas workflows give the correct value, or an error whose suggested fixes are valid.

A row's value identifies it: the target is 10 times its id, and the prediction is 1 more. So the
MAE is 1 only if every row is paired with itself. Run this file to count the outcomes.
"""

import collections
import re

import numpy as np
import pandas as pd

import jmae

KEYS = ["store", "day"]


def make_frame(rng):
    stores = [[*"abc"], [0, 1, 2]][rng.integers(2)]
    days = [pd.date_range("2026", periods=3), [0, 1, 2]][rng.integers(2)]
    frame = pd.MultiIndex.from_product([stores, days], names=KEYS).to_frame(index=False)
    frame = frame.assign(y=10.0 * np.arange(9), p=10.0 * np.arange(9) + 1)
    order = [KEYS, KEYS[::-1], None][rng.integers(3)]
    frame = frame.sort_values(order) if order else frame.sample(frac=1, random_state=rng)
    return frame.reset_index(drop=True) if rng.random() < 0.7 else frame


def apply_row_step(rng, series, frame):
    """Applies a random operation to `series` that preserves each row's value and labels."""
    is_unchanged = series.index.equals(frame.index)
    groups = series.groupby(frame.store.to_numpy() if is_unchanged else np.arange(len(series)) % 2)
    steps = [
        lambda: groups.rolling(1).mean(),
        lambda: groups.expanding().apply(lambda window: window[-1], raw=True),
        lambda: groups.apply(lambda group: group + 0),
        lambda: groups.shift(0),
        lambda: series[groups.shift(1).notna().to_numpy()],
        lambda: series.sort_index(),
        lambda: series.sort_values(ascending=bool(rng.integers(2))),
        lambda: series[series > 15],
        lambda: series.swaplevel() if series.index.nlevels > 1 else series,
        lambda: series.swaplevel().sort_index() if series.index.nlevels > 1 else series,
    ]
    return steps[rng.integers(len(steps))]()


def make_columns(rng, frame):
    if rng.random() < 0.3:
        frame = frame.set_index(KEYS, drop=False)
    preds, target = frame.p, frame.y
    for _ in range(rng.integers(1, 3)):
        seed, side = rng.integers(2**32), rng.choice(["preds", "preds", "target", "both"])
        if side != "target":
            preds = apply_row_step(np.random.default_rng(seed), preds, frame)
        if side != "preds":
            target = apply_row_step(np.random.default_rng(seed), target, frame)
    return preds, target


def make_table(rng, frame, column):
    index, columns = KEYS if rng.random() < 0.85 else KEYS[::-1]
    table = [
        lambda: frame.pivot(index=index, columns=columns, values=[column]),
        lambda: frame.pivot(index=index, columns=columns, values=column),
        lambda: frame.set_index(KEYS)[[column]].unstack(columns),
    ][rng.integers(3)]()
    if rng.random() < 0.3:
        table = table.iloc[:, rng.permutation(3)]
    return table.sort_index(ascending=False) if rng.random() < 0.1 else table


def are_rows_aligned(preds, target):
    """Returns whether `preds` and `target` have the same row order. Column order is ignored."""
    preds, target = (np.sort(x.to_numpy().reshape(len(x), -1)) for x in (preds, target))
    return np.array_equal(preds, target + 1)


def run_workflow(seed):
    """Returns the outcome, and the outcome of each fix that an error recommends."""
    rng = np.random.default_rng(seed)
    frame = make_frame(rng)
    if rng.random() < 0.3:
        preds, target = make_table(rng, frame, "p"), make_table(rng, frame, "y")
    else:
        preds, target = make_columns(rng, frame)
    is_aligned = are_rows_aligned(preds, target)
    try:
        return ["correct value" if is_mae_one(preds, target) else "incorrect value"]
    except ValueError as error:
        message = str(error)
    outcomes = ["aligned inputs rejected" if is_aligned else "misaligned inputs rejected"]
    arguments = {"preds": preds, "target": target}
    if fix := re.search(r"(preds|target)\S*(?: \S+)?\.reindex\(\w+\.index\)", message):
        try:
            is_fixed = is_mae_one(**arguments | {fix[1]: eval(fix[0], dict(arguments))})
        except (AssertionError, TypeError, ValueError):  # pandas raises each of these.
            is_fixed = False
        outcomes.append("reindex is correct" if is_fixed else "reindex is incorrect")
    if "to_numpy" in message:
        is_conditional = re.search(r"If the rows are in the same order, pass \S+to_numpy", message)
        outcomes.append(
            "to_numpy is conditional" if is_conditional else "to_numpy has no condition"
        )
    return outcomes


def is_mae_one(preds, target):
    return jmae.compute(jmae.score(preds, target)) == 1


def count_outcomes(workflow_count):
    return collections.Counter(x for seed in range(workflow_count) for x in run_workflow(seed))


def test_workflows_give_the_correct_value_or_an_error_with_a_valid_fix():
    counts = count_outcomes(300)
    assert not counts.keys() & {
        "incorrect value",
        "reindex is incorrect",
        "to_numpy has no condition",
    }
    assert min(counts["correct value"], counts["misaligned inputs rejected"]) > 60
    assert counts["reindex is correct"] > 20
    assert counts["aligned inputs rejected"] < counts["correct value"] / 5


if __name__ == "__main__":
    for outcome, count in sorted(count_outcomes(1000).items()):
        print(f"{count:5} {outcome}")
