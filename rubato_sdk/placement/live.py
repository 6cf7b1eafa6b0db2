"""Places the events of a stream whose length is unknown, with a bounded lookahead.

Each step plans the pending frames by dynamic programming, and commits only the first events. A
penalty on the plan's distance from the event budget lets speech use events that a pause saves.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rubato_sdk.arithmetic import ceil_div, round_up
from rubato_sdk.arrays import FloatArray, IntArray
from rubato_sdk.placement.features import EventCosts
from rubato_sdk.spec import CodecSpec

_COMMIT_FRACTION = 0.2  # of the window; smaller steps read the encoder's weights more often
_TIE_BREAK_WEIGHT = 1e-6
_MIN_COST_SCALE = 1e-9
_TARGET_SURPLUS_SECONDS = 0.04  # offsets the deficit that speech causes, to protect the last word


class _Plan(NamedTuple):
    """Indexed by `[event count, whether the last event exceeds the native duration, end]`."""

    totals: FloatArray
    durations: IntArray
    has_transition: NDArray[np.bool_]


def compute_min_window_frame_count(spec: CodecSpec, event_rate: float) -> int:
    """Return the shortest window with which `LivePlanner` can always meet the budget.

    The window must contain two events of the budget, one to commit and one for the stream's end.
    """
    if event_rate == spec.max_event_rate:
        return spec.native_duration
    return math.ceil(1.5 * spec.grid / event_rate) + spec.native_duration + 1


class LivePlanner:
    """Chooses one stream's durations, so that its total is the budget wherever it ends.

    A step is due once `window_frame_count` frames are pending, at `horizon_frame_index`.

    Attributes:
        frame_count: The frames that the committed events cover.
        event_count: The number of committed events.
    """

    def __init__(self, spec: CodecSpec, event_rate: float, window_frame_count: int) -> None:
        self.frame_count = 0
        self.event_count = 0
        self.is_fixed_rate = event_rate == spec.max_event_rate
        self._spec = spec
        self._event_rate = event_rate
        self._window_frame_count = window_frame_count
        # Enough events for the last window, so that none of them exceeds `max_duration`.
        self._reserved_event_count = 1 + 2 * window_frame_count // spec.max_duration
        self._follows_long_event = False

    @property
    def horizon_frame_index(self) -> int:
        """The stream's frame count at the next step, a multiple of the native duration."""
        return round_up(self.frame_count + self._window_frame_count, self._spec.native_duration)

    def count_remaining_events(self, total_frame_count: int) -> int:
        """Return how many events must still follow, if the stream has `total_frame_count`."""
        return int(self._spec.count_events(total_frame_count, self._event_rate)) - self.event_count

    def choose_durations(self, costs: EventCosts) -> IntArray:
        """Return the durations to commit, from `costs` whose last frame is at the horizon."""
        pending_count = self.horizon_frame_index - self.frame_count
        event_costs = costs.events[:, -pending_count:].double().cpu().numpy()
        transition_costs = np.zeros(pending_count)
        if costs.transitions is not None:
            transition_costs = costs.transitions[-pending_count:].double().cpu().numpy()
        candidates = np.array(costs.durations)
        mean_duration = self._spec.grid / self._event_rate

        # Costs are relative to that of a typical event, so the penalty suits every event rate.
        typical_index = min(bisect_left(costs.durations, mean_duration + 1), len(candidates) - 1)
        typical_costs = event_costs[typical_index, : pending_count - candidates[typical_index] + 1]
        scale = max(typical_costs.mean(), _MIN_COST_SCALE)
        event_costs = event_costs / scale + _TIE_BREAK_WEIGHT * candidates[:, None] ** 2
        plan = self._search_plans(event_costs, transition_costs / scale, candidates)

        # A plan ends less than a native duration before the horizon.
        ends = np.arange(pending_count + 1)
        event_counts = self.event_count + np.arange(len(plan.totals))[:, None, None]
        surplus = (self.frame_count + ends) / mean_duration - event_counts
        totals = (
            plan.totals
            + costs.budget_weight * (surplus - _TARGET_SURPLUS_SECONDS * self._event_rate) ** 2
        )
        totals[..., : -self._spec.native_duration] = np.inf
        final_state = np.unravel_index(totals.argmin(), totals.shape)
        durations = _backtrack_durations(plan, *map(int, final_state))

        ends = durations.cumsum()
        ends = ends[: np.searchsorted(ends, _COMMIT_FRACTION * self._window_frame_count) + 1]
        is_feasible = self._mask_feasible_commits(np.arange(1, len(ends) + 1), ends)
        return durations[: np.flatnonzero(is_feasible)[-1] + 1]

    def commit(self, durations: IntArray) -> None:
        """Advance past events of `durations`."""
        self.frame_count += int(durations.sum())
        self.event_count += len(durations)
        self._follows_long_event = bool(durations[-1] > self._spec.native_duration)

    def _mask_feasible_commits(
        self, event_counts: IntArray | int, frame_counts: IntArray
    ) -> NDArray[np.bool_]:
        """Return whether the budget can still be met after each commit of these sizes.

        If the stream ends at the horizon, its remaining events must fit the remaining frames, and
        they then fit at any later end too. The next step must also have an event to commit.
        """
        spec = self._spec
        horizon = self.horizon_frame_index
        ends = self.frame_count + frame_counts
        remaining_counts = self.count_remaining_events(horizon) - np.asarray(event_counts)
        group_counts = ceil_div(ends + self._window_frame_count, spec.native_duration)
        next_horizons = group_counts * spec.native_duration
        next_counts = spec.count_events(next_horizons, self._event_rate) - self.event_count
        return np.asarray(
            (remaining_counts >= self._reserved_event_count)
            & (remaining_counts * spec.native_duration <= horizon - ends)
            & (next_counts - event_counts > self._reserved_event_count)
        )

    def _search_plans(
        self, event_costs: FloatArray, transition_costs: FloatArray, candidates: IntArray
    ) -> _Plan:
        """Return the cheapest plan for each event count and end. Its first event is feasible."""
        pending_count = len(transition_costs)
        ends = np.arange(pending_count + 1)
        starts = (ends - candidates[:, None]).clip(0, pending_count - 1)
        costs_by_end = np.take_along_axis(event_costs, starts, 1)
        costs_by_end[ends < candidates[:, None]] = np.inf
        is_long = (candidates > self._spec.native_duration).astype(np.int64)[:, None]

        shape = (pending_count // self._spec.native_duration + 1, 2, len(ends))
        plan = _Plan(np.full(shape, np.inf), np.full(shape, candidates[0]), np.zeros(shape, bool))
        plan.totals[0, int(self._follows_long_event), 0] = 0
        for count in range(1, len(plan.totals)):
            previous_totals = plan.totals[count - 1, :, :-1]
            switched_totals = previous_totals[::-1] + transition_costs
            plan.has_transition[count - 1, :, :-1] = switched_totals < previous_totals
            totals = np.minimum(previous_totals, switched_totals)[is_long, starts] + costs_by_end
            if count == 1:
                totals[:, ~self._mask_feasible_commits(1, ends)] = np.inf
            choices = totals[1:].argmin(0) + 1
            plan.totals[count] = totals[0], totals[choices, ends]
            plan.durations[count, 1] = candidates[choices]
        return plan


def _backtrack_durations(plan: _Plan, event_count: int, is_long: int, end: int) -> IntArray:
    durations = np.empty(event_count, np.int64)
    for index in reversed(range(event_count)):
        durations[index] = plan.durations[index + 1, is_long, end]
        end -= int(durations[index])
        is_long ^= int(plan.has_transition[index, is_long, end])
    return durations
