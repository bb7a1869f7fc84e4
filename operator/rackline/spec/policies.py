"""The placement, network and failure policies of a job."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from rackline.spec.base import Model
from rackline.spec.rules import Rule, ValidatedModel, is_one_of, is_set

Delegate = Literal["none", "kueue", "volcano", "scheduler"]
FailureAction = Literal["FailJob", "Ignore", "Count"]


class Placement(ValidatedModel):
    """Placement constraints. The planner minimizes predicted synchronization time, then the rack count."""

    within: str | None = Field(default=None, max_length=317, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_./]*$")
    """A hard bound: all pods are in one domain of this level, such as node, rack or zone. The key of the
    node label that defines a level names it too."""
    delegate: Literal["auto", Delegate] = "auto"
    """Leave admission and placement to Kueue, to Volcano, or to the scheduler and an autoscaler. The pods
    are created unpinned, and the Plan is made from where they were bound. auto delegates a job that has
    Kueue's queue label, another schedulerName or scheduling gates."""
    queue: str | None = Field(default=None, max_length=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """The LocalQueue of Kueue, or the Queue of Volcano."""

    rules = (
        Rule(
            "queue names a queue of Kueue or Volcano; set delegate: kueue or delegate: volcano",
            ~is_set("queue") | is_one_of("delegate", "kueue", "volcano"),
        ),
    )


class NetworkPolicy(Model):
    """Restricts access to the job's ports to its own pods, as torch.distributed has no authentication."""

    enabled: StrictBool = True
    """Whether the job gets a NetworkPolicy. It does not protect pods with hostNetwork."""
    open_ports: tuple[Annotated[StrictInt, Field(ge=1, le=65535)], ...] = Field(default=(), max_length=32)
    """TCP ports that anyone may reach, such as TensorBoard's. The job's own three ports cannot be opened."""


class OnExitCodes(Model):
    """Matches a container that exited with a code other than 0."""

    container_name: str | None = Field(default=None, max_length=63)
    """Restricts the rule to the first container or an init container. Sidecars never fail a job."""
    operator: Literal["In", "NotIn"]
    """Whether the code must be among the values, or not among them."""
    values: tuple[Annotated[StrictInt, Field(ge=0, le=255)], ...] = Field(min_length=1, max_length=255)
    """Exit codes."""


class OnPodCondition(Model):
    """Matches a pod that has this condition."""

    type: str = Field(max_length=316)
    """The condition type, such as DisruptionTarget."""
    status: Literal["True", "False", "Unknown"] = "True"
    """The status that the condition must have."""


class FailureRule(ValidatedModel):
    """One rule, as in a Job's podFailurePolicy."""

    action: FailureAction
    """FailJob ends the job at once. Ignore restarts it without counting. Count restarts it, up to
    maxRestarts times."""
    on_exit_codes: OnExitCodes | None = None
    on_pod_conditions: tuple[OnPodCondition, ...] | None = Field(default=None, min_length=1, max_length=20)
    """Matches a pod that has any of these conditions."""

    rules = (
        Rule(
            "a rule needs exactly one of onExitCodes and onPodConditions",
            is_set("on_exit_codes") ^ is_set("on_pod_conditions"),
        ),
    )


class FailurePolicy(Model):
    """How the root cause of a failed attempt is handled. If no rule matches, evictions, preemptions and node
    losses restart the job without counting, and other failures count toward maxRestarts."""

    rules: tuple[FailureRule, ...] = Field(default=(), max_length=20)
    """The rules, in order. The first matching rule applies."""
