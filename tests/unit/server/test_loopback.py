import os

import httpx
import pytest

from rackline.local import LocalRun
from rackline.planner import Inventory
from rackline.server.loopback import serve_local_dashboard
from rackline.spec.job import TrainingJob
from tests.integration.operator.harness import build_manifest


@pytest.fixture
async def dashboard():
    run = LocalRun(TrainingJob.model_validate(build_manifest()), Inventory.create_local(), print)
    async with serve_local_dashboard(run) as address, httpx.AsyncClient(base_url=address.url) as http:
        http.key = address.key
        yield http


JOBS_PATH = "/api/v1/namespaces/default/trainingjobs"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Host": "localhost.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
async def test_cross_site_request_is_rejected(dashboard, headers):
    assert (await dashboard.post(f"{JOBS_PATH}/job/suspend", headers=headers)).status_code == 403
    assert not (await dashboard.get(f"{JOBS_PATH}/job")).json()["spec"]["suspend"]


async def test_other_os_user_requires_key(dashboard, monkeypatch):
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    assert (await dashboard.get(JOBS_PATH)).status_code == 401
    assert (await dashboard.get(JOBS_PATH, headers={"Authorization": "Bearer guess"})).status_code == 401
    assert (
        await dashboard.get(JOBS_PATH, headers={"Authorization": f"Bearer {dashboard.key}"})
    ).status_code == 200


async def test_owner_can_suspend_and_delete_but_not_create_jobs(dashboard):
    same_origin_headers = {"Origin": str(dashboard.base_url).rstrip("/"), "Sec-Fetch-Site": "same-origin"}
    assert (await dashboard.post(f"{JOBS_PATH}/job/suspend", headers=same_origin_headers)).json()["spec"][
        "suspend"
    ]
    assert (await dashboard.post(JOBS_PATH, json=build_manifest("another"))).status_code == 403
    assert (await dashboard.delete(f"{JOBS_PATH}/another")).status_code == 404
    assert (await dashboard.delete(f"{JOBS_PATH}/job")).status_code == 204
