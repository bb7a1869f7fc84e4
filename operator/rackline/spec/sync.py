"""The gradient synchronization settings of a job."""

from typing import TYPE_CHECKING, Literal

from pydantic import Field, StrictInt

from rackline.plan.codec_registry import CODECS
from rackline.plan.model import Fidelity
from rackline.plan.strategy_registry import OFFLOADS, STRATEGIES
from rackline.spec.base import Model
from rackline.spec.quantity import Quantity, parse_integer_quantity
from rackline.spec.rules import Rule, ValidatedModel, is_empty, is_one_of, is_set

if TYPE_CHECKING:
    Strategy = str
    Codec = str
    Offload = str
else:
    Strategy = Literal["auto", "none", *STRATEGIES]
    Codec = Literal["auto", *CODECS]
    Offload = Literal["auto", "none", *OFFLOADS]

_HAS_NO_SERVER_SETTINGS = ~is_set("servers") & is_one_of("staleness", 0)
_HAS_NO_EXPLICIT_OFFLOAD = is_one_of("offload", "auto", "none")


class Resources(Model):
    """Compute resources, as in a container."""

    requests: dict[str, Quantity] = Field(default_factory=dict)
    """The resources that the scheduler reserves."""
    limits: dict[str, Quantity] = Field(default_factory=dict)
    """The maximum resources that the container may use."""


class Sync(ValidatedModel):
    """Gradient synchronization settings. The defaults select the fastest route that preserves the loss."""

    strategy: Strategy = "auto"
    """The route that gradients take. auto starts from a prediction, then follows measured step times.
    none plans no route, for a job that exchanges no gradients."""
    fidelity: Fidelity = "high"
    """exact: the uncompressed mean. high: only codecs shown to keep the validation loss within 1%, and only
    on links labeled or measured as slow. aggressive: any codec."""
    codec: Codec = "auto"
    """The codec of the slow links. An explicit codec is used even if fidelity high would not select it."""
    offload: Offload = "auto"
    """switch sums in aggregator pods; nic compresses in an engine beside each worker. Both need labeled
    nodes. Without them the job runs on the hosts alone, and its status says why."""
    stages: dict[str, Literal["mesh", "ring", "server"]] = Field(default_factory=dict, max_length=16)
    """For strategy hierarchical: how the domains of a level sum, such as {rack: ring}. Default: from the
    cost model."""
    servers: StrictInt | None = Field(default=None, ge=1, le=1024)
    """The number of parameter servers. Default: from the cost model."""
    staleness: StrictInt = Field(default=0, ge=0, le=16)
    """How many steps a worker may run ahead of the slowest. Above 0 it needs parameter servers."""
    gradient_size: Quantity | None = None
    """The size of the model's gradients, such as 400Mi: a hint for placement and predicted times. The
    workers measure the real size when they start."""
    server_resources: Resources | None = None
    """Resources of each parameter server and aggregator. Default: up to 1 CPU, memory that follows
    gradientSize, and the first container's limits."""

    rules = (
        Rule(
            "servers and staleness need parameter servers; set strategy: parameter-server, or remove them",
            is_one_of("strategy", "auto", "parameter-server") | _HAS_NO_SERVER_SETTINGS,
        ),
        Rule(
            "stages need strategy: hierarchical; set that, or remove them",
            is_one_of("strategy", "hierarchical") | is_empty("stages"),
        ),
        Rule(
            "fidelity: exact allows no codec; remove the codec, or set fidelity: high",
            ~is_one_of("fidelity", "exact") | is_one_of("codec", "auto", "none"),
        ),
        Rule(
            "strategy: none allows no codec; remove the codec, or set strategy: auto",
            ~is_one_of("strategy", "none") | is_one_of("codec", "auto", "none"),
        ),
        Rule(
            "fidelity: exact allows no offload, since both round the gradients; set fidelity: high",
            ~is_one_of("fidelity", "exact") | _HAS_NO_EXPLICIT_OFFLOAD,
        ),
        Rule(
            "an offload needs strategy auto or hierarchical, with no servers or staleness; set offload: auto",
            _HAS_NO_EXPLICIT_OFFLOAD
            | (is_one_of("strategy", "auto", "hierarchical") & _HAS_NO_SERVER_SETTINGS),
        ),
    )

    @property
    def requires_servers(self) -> bool:
        """Whether the settings require parameter servers."""
        return self.strategy == "parameter-server" or bool(self.servers or self.staleness)

    @property
    def gradient_bytes(self) -> int | None:
        """gradientSize in bytes, or None if it is unset or 0."""
        return parse_integer_quantity(self.gradient_size or 0) or None
