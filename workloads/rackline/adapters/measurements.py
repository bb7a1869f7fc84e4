"""Summarizes the measurements of a DDP model's ranks for the job status."""

from rackline.adapters.ddp_hook import CommHookState
from rackline.plan import Plan
from rackline.plan.codec_registry import get_lowest_ratio_codec
from rackline.plan.cost import estimate_cost, is_native, with_native_all_reduce
from rackline.plan.network import Network
from rackline.plan.progress import Measurements
from rackline.plan.step_model import estimate_step_seconds, with_bandwidths
from rackline.sync.route_policy import RoutePolicy, StepTimes


def summarize_measurements(
    plan: Plan, policy: RoutePolicy | None, hook: CommHookState | None, times: StepTimes | None
) -> Measurements:
    """Return the measurements of a model from its `plan`, `policy`, `hook` and latest step `times`."""
    bandwidths = policy.measurement.bandwidths if policy and policy.measurement else {}
    if is_native(plan.route):
        return Measurements(bandwidths)
    native_plan = with_native_all_reduce(with_bandwidths(plan, bandwidths))
    native_seconds = policy.get_measured_seconds(native_plan.route) if policy else None
    is_measured = native_seconds is not None
    if not is_measured and times and any(level.bandwidths for level in native_plan.levels):
        cost = estimate_cost(Network(native_plan), native_plan.route)
        native_seconds = estimate_step_seconds(cost, plan.gradient_bytes or 0, times.compute)
    controller = hook.precision_controller if hook else None
    return Measurements(
        bandwidths,
        _get_bits_per_value(plan, hook),
        controller.relative_error if controller else None,
        native_seconds,
        is_measured,
    )


def _get_bits_per_value(plan: Plan, hook: CommHookState | None) -> float | None:
    if not (hook and hook.communicator):
        return None
    feedbacks = hook.communicator.list_feedbacks(get_lowest_ratio_codec(plan.route.codecs))
    numel = sum(feedback.compressor.layout.numel for feedback in feedbacks)
    payload_bytes = sum(feedback.compressor.payload_bytes for feedback in feedbacks)
    return round(8 * payload_bytes / numel, 2) if numel else None
