"""Plans for tests and benchmarks, built without a planner."""

from rackline.plan import Level, Member, Plan, Route, RouteRequest
from rackline.plan.routes import select_route


def build_member(rack, name, index=0):
    """Return a member on node `name` in the rack with index `rack`."""
    return Member(node=name, index=index, host="127.0.0.1", domains=(name, f"r{rack}"))


def build_placed_plan(racks=(2, 2), nic=None, uplink=None, **fields):
    """Return a plan with one worker per node. `racks` has each rack's worker count; bandwidths are bit/s."""
    rack_indexes = [rack for rack, count in enumerate(racks) for _ in range(count)]
    workers = tuple(build_member(rack, f"n{index}", index) for index, rack in enumerate(rack_indexes))
    members = workers + fields.get("servers", ()) + fields.get("aggregators", ())
    levels = tuple(
        Level(name, bandwidths={member.domains[index]: bandwidth for member in members} if bandwidth else {})
        for index, (name, bandwidth) in enumerate((("node", nic), ("rack", uplink)))
    )
    return Plan(workers=workers, levels=levels, **fields)


def build_routed_plan(racks=(2, 2), nic=None, uplink=None, request=None, **fields):
    """Return a placed plan with the route that the cost model selects."""
    return select_route(build_placed_plan(racks, nic, uplink, **fields), request or RouteRequest())


def with_codecs(plan, codecs, stages=None, strategy="hierarchical"):
    """Return `plan` with a fixed route. `stages` defaults to a mesh at every level."""
    return plan.with_route(Route(strategy, codecs, stages or ("mesh",) * len(codecs)))
