"""The planner's description of each codec, which imports no torch. A new codec needs one entry here."""

from collections.abc import Iterable
from dataclasses import dataclass

from rackline.plan.model import Fidelity


@dataclass(frozen=True)
class CodecSpec:
    implementation: str
    """`module:Class`, a subclass of `rackline.codecs.Compressor`."""
    ratio: float
    """Bytes on the wire for each float32 byte, on a typical model."""
    encode_rate: float
    """Float32 bytes per second on one CPU thread, with error feedback. Rounded from benchmarks/codecs.py."""
    decode_rate: float
    fidelity: Fidelity
    """The strictest fidelity that may select it. `high` needs a pass in benchmarks/quality.py."""


CODECS: dict[str, CodecSpec] = {
    "none": CodecSpec("rackline.codecs.cast:Float32Compressor", 1.0, 10e9, 10e9, "exact"),
    "bf16": CodecSpec("rackline.codecs.cast:Bfloat16Compressor", 0.5, 18e9, 10e9, "high"),
    "int8": CodecSpec("rackline.codecs.uniform:Int8Compressor", 0.256, 1e9, 4e9, "high"),
    "int4": CodecSpec("rackline.codecs.uniform:Int4Compressor", 0.133, 1e9, 4e9, "aggressive"),
    "adaptive": CodecSpec("rackline.codecs.uniform:AdaptiveCompressor", 0.108, 1e9, 4e9, "high"),
    "ternary": CodecSpec("rackline.codecs.uniform:TernaryCompressor", 0.062, 1e9, 4e9, "aggressive"),
    "lowrank": CodecSpec("rackline.codecs.lowrank:LowRankCompressor", 0.04, 0.6e9, 2.5e9, "aggressive"),
    "topk": CodecSpec("rackline.codecs.topk:TopKCompressor", 0.015, 1.3e9, 9e9, "aggressive"),
}
RESIDUAL_FREE_CODEC = "bf16"
"""The codec of the lowest ratio that keeps no residual."""


def get_wire_ratio(codec: str, value_bytes: float) -> float:
    """Return the bytes that `codec` sends per byte, for values of `value_bytes`. At 1 it is skipped."""
    return 1 if codec == "none" else min(1, CODECS[codec].ratio * 4 / value_bytes)


def get_lowest_ratio_codec(codecs: Iterable[str]) -> str:
    """Return the lowest-ratio codec in `codecs`. Flat routes and a hierarchy's results use it."""
    return min(codecs, key=lambda codec: CODECS[codec].ratio, default="none")
