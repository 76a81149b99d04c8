"""Cuts a row of sizes into one run for each budget. Nothing here knows of models."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate


def count_fitting(sizes: Sequence[int], budgets: Sequence[int]) -> int:
    """Count the leading sizes that the budgets can hold, in order.

    >>> count_fitting([4, 4, 4, 4], [9, 5])
    3
    """
    return _reaches([0, *accumulate(sizes)], budgets)[-1]


def balance(sizes: Sequence[int], budgets: Sequence[int]) -> list[int]:
    """Return how many sizes each budget gets. They must fit, and no budget may be 0.

    The largest share of a budget is as small as it can be. Within that, the runs are even.

    >>> balance([8, 1, 1, 1, 1], [10, 10, 10])
    [1, 2, 2]
    """
    totals = [0, *accumulate(sizes)]
    limits = _tightest_limits(totals, budgets)
    reaches = _reaches(totals, limits)
    costs = [0.0]
    starts = []
    for budget, limit, reach in zip(budgets, limits, reaches[1:], strict=True):
        costs, best_starts = _add_run(totals, costs, budget, limit, reach)
        starts.append(best_starts)
    counts, end = [], len(sizes)
    for best_starts in reversed(starts):
        counts.append(end - best_starts[end])
        end = best_starts[end]
    return counts[::-1]


def _reaches(totals: list[int], limits: Sequence[int]) -> list[int]:
    """Return where the runs end if each takes all that it can, after a leading 0."""
    ends = [0]
    for limit in limits:
        ends.append(bisect_right(totals, totals[ends[-1]] + limit) - 1)
    return ends


def _tightest_limits(totals: list[int], budgets: Sequence[int]) -> list[int]:
    """Shrink all budgets by one factor, as far as everything still fits."""
    # Two different shares are at least one of these steps apart, so the search is exact.
    steps = max(budgets, default=1) ** 2
    low, high = 0, steps
    while low < high:
        middle = (low + high) // 2
        if _reaches(totals, [b * middle // steps for b in budgets])[-1] == len(totals) - 1:
            high = middle
        else:
            low = middle + 1
    return [budget * high // steps for budget in budgets]


def _add_run(
    totals: list[int], before: list[float], budget: int, limit: int, reach: int
) -> tuple[list[float], list[int]]:
    """For each end up to `reach`, find the least cost with one more run, and that run's start.

    A run costs size² / budget, whose sum is least where all shares are equal. The best start
    then never falls as the end rises, so each end that is solved halves the search for the rest.
    """
    costs, starts = [0.0] * (reach + 1), [0] * (reach + 1)
    pending = [(0, reach, 0, len(before) - 1)]
    while pending:
        first_end, last_end, first_start, last_start = pending.pop()
        if first_end > last_end:
            continue
        end = (first_end + last_end) // 2
        # Of equal costs the latest start wins, which leaves the later budgets unused.
        costs[end], starts[end] = min(
            (
                (before[start] + size * size / budget, start)
                for start in range(min(last_start, end), first_start - 1, -1)
                if (size := totals[end] - totals[start]) <= limit
            ),
            key=lambda option: option[0],
        )
        pending.append((first_end, end - 1, first_start, starts[end]))
        pending.append((end + 1, last_end, starts[end], last_start))
    return costs, starts
