import asyncio
from unittest.mock import AsyncMock

from rackline.operator import leader_election
from rackline.operator.leader_election import LeaderElector


async def test_leader_stops_at_renew_deadline_if_api_server_hangs(monkeypatch):
    kube = AsyncMock()
    kube.get.return_value = {}
    elector = LeaderElector(kube, "default", "lease", "first")
    await elector.acquire_lease()
    assert kube.create.call_args.args[1]["spec"]["holderIdentity"] == "first"

    async def hang_request(path):
        await asyncio.Future()

    kube.get.side_effect = hang_request
    monkeypatch.setattr(leader_election, "_RENEW_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(leader_election, "_RENEW_DEADLINE_SECONDS", 0.1)
    await asyncio.wait_for(elector.renew_until_lost(), timeout=60)
    kube.replace.assert_not_called()
