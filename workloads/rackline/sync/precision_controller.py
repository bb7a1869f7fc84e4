"""Keeps each parameter's measured compression error under a bound, by changing its precision."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from rackline.codecs.precision import (
    STRICT_ERROR_BOUND,
    get_initial_precision,
    get_relative_error,
    select_precisions,
)
from rackline.plan.network import Network
from rackline.plan.strategy_registry import get_strategy_spec
from rackline.sync.communicator import Communicator

UPDATE_INTERVAL_STEPS = 32


def is_update_step(step_count: int) -> bool:
    """Return whether precisions are updated after `step_count` steps: at powers of two, then regularly.

    It does not depend on timing, so a run can be repeated exactly.
    """
    is_power_of_two = step_count & (step_count - 1) == 0
    return step_count > 1 and (is_power_of_two or step_count % UPDATE_INTERVAL_STEPS == 0)


class PrecisionController:
    """Selects the precisions of one Communicator.

    All ranks must update with the same statistics and bound.
    """

    def __init__(
        self, communicator: Communicator, keys: Sequence[int], rounding_count: int | None = None
    ) -> None:
        """Create the controller.

        `keys` are those of all parameters. `rounding_count` defaults to that of the route's all-reduce.
        """
        self._communicator, self._keys, self._rounding_count = communicator, keys, rounding_count
        self.relative_error: float | None = None
        """The result's relative error over all parameters at the last update. None if not measured."""
        self.reset(STRICT_ERROR_BOUND)

    def reset(self, error_bound: float) -> None:
        """Set every precision to the lowest that should meet `error_bound` on the current route."""
        precision = get_initial_precision(error_bound, self._count_roundings())
        self._communicator.set_precisions(dict.fromkeys(self._keys, precision))
        self.relative_error = None

    def collect_statistics(self) -> Tensor:
        """Return this rank's squared error and squared norm for each key, and start a new measurement."""
        return self._communicator.collect_error_statistics(self._keys)

    def apply_statistics(self, statistics: Tensor, error_bound: float) -> None:
        """Select new precisions from `statistics`, which is `collect_statistics` summed over the ranks."""
        by_key = dict(zip(self._keys, statistics.tolist(), strict=True))
        rounding_count, current = self._count_roundings(), self._communicator.precisions
        self.relative_error = get_relative_error(by_key.values(), rounding_count)
        if "adaptive" not in self._communicator.plan.route.codecs:
            return
        selected = select_precisions(current, by_key, error_bound, rounding_count)
        if selected != current:
            self._communicator.set_precisions(selected)

    def update(self, group: dist.ProcessGroup, error_bound: float) -> None:
        """Sum the statistics over `group` and apply them. `error_bound` must be the same on all ranks."""
        statistics = self.collect_statistics().to(self._communicator.context.device)
        dist.all_reduce(statistics, group=group)
        self.apply_statistics(statistics, error_bound)

    def _count_roundings(self) -> int:
        plan = self._communicator.plan
        return self._rounding_count or get_strategy_spec(plan.route).count_roundings(
            Network(plan, plan.route.stages), plan.route.codecs
        )
