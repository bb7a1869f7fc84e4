"""Selects flows that load each link more than any other link on their paths."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from rackline.planner.topology import Domain, Topology
from rackline.worker.probe_format import Flow

PEER_COUNT = 3
"""The number of peer domains in a link's test, so that each peer's link carries only part of the load."""
_SENDERS_PER_RECEIVER = 4


@dataclass(frozen=True)
class LinkTest:
    link: Domain
    """The domain whose uplink is tested."""
    flows: tuple[Flow, ...]


class ProbeSchedule:
    """The tests of all links between `node_names`, grouped into rounds."""

    def __init__(self, topology: Topology, node_names: Collection[str]) -> None:
        self.topology = topology
        self.leaves = sorted((topology.leaves[name] for name in node_names), key=lambda leaf: leaf.order)
        self.rounds: list[list[LinkTest]] = []
        """The tests by round. The tests of a round share no link, and run concurrently."""
        links_by_round: list[set[Domain]] = []
        for test in (*self._build_tests(level) for level in range(len(topology.levels))):
            links = {*self.get_path(flow) for flow in test.flows}
            free_rounds = (index for index, used in enumerate(links_by_round) if used.isdisjoint(links))
            round_index = next(free_rounds, len(self.rounds))
            if round_index == len(self.rounds):
                self.rounds.append([])
                links_by_round.append(set())
            self.rounds[round_index].append(test)
            links_by_round[round_index] |= links

    @property
    def node_names(self) -> list[str]:
        return [leaf.name for leaf in self.leaves]

    @property
    def flows_by_round(self) -> list[list[Flow]]:
        return [[*test.flows for test in tests] for tests in self.rounds]

    def get_path(self, flow: Flow) -> list[Domain]:
        """Return the links that `flow` crosses."""
        source, target = ((self.leaves[index], *self.leaves[index].ancestors) for index in flow)
        return [*pair for pair in zip(source, target, strict=True) if pair[0] is not pair[1]]

    def _build_tests(self, level: int) -> list[LinkTest]:
        members: dict[Domain, list[int]] = {}
        for node_index, leaf in enumerate(self.leaves):
            members.setdefault(leaf.get_ancestor(level), []).append(node_index)
        domains, tests = list(members), []
        for index, domain in enumerate(domains):
            others = domains[index + 1 :] + domains[:index]
            # A domain in parentheses replaces a missing label, so it cannot be given a bandwidth label.
            if not others or (level and domain.name.startswith("(")):
                continue
            others.sort(key=lambda other: len(self.get_path((members[domain][0], members[other][0]))))
            receivers_by_peer = [members[peer] for peer in others[:PEER_COUNT]]
            receiver_count = sum(map(len, receivers_by_peer))
            senders = members[domain][: _SENDERS_PER_RECEIVER * receiver_count]
            # With fewer than PEER_COUNT peers, a sender connects to several nodes of each.
            cycles = itertools.cycle([itertools.cycle(receivers) for receivers in receivers_by_peer])
            receiver_cycles = list(itertools.islice(cycles, min(PEER_COUNT, receiver_count)))
            flows = dict.fromkeys((sender, next(cycle)) for sender in senders for cycle in receiver_cycles)
            tests.append(LinkTest(domain, tuple(flows)))
        return tests
