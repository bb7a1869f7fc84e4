"""The operator's configuration."""

from dataclasses import dataclass, field

from rackline.lifecycle.containers import RuntimeImage
from rackline.planner import TopologySettings


@dataclass(frozen=True, kw_only=True)
class OperatorSettings:
    """The settings of one replica. `rackline operator --help` describes each of them."""

    runtime_image: RuntimeImage
    identity: str
    kubeconfig: str | None
    context: str | None
    namespace: str | None
    operator_namespace: str
    lease_name: str
    host: str
    port: int
    node_loss_seconds: float
    progress_seconds: float
    topology: TopologySettings = field(default_factory=TopologySettings)
