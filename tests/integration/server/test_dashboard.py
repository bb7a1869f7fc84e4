"""The dashboard in Chromium, over the real API server and the real operator."""

import re
from dataclasses import replace

import pytest
import yaml
from playwright.sync_api import expect

from rackline.lifecycle.history import HISTORY_KEY, RecoveryMark, read_history
from tests.cluster import wait_until
from tests.integration.server.browser import count_painted_pixels, locate_card, locate_phase, sign_in
from tests.integration.server.harness import (
    ALL_PERMISSIONS,
    TENANT_PERMISSIONS,
    XSS_MARKUP,
    build_manifest,
    start_service,
)
from tests.integration.server.simulated_training import SimulatedTraining

pytestmark = pytest.mark.slow


def locate_tile(page, label):
    return page.locator(".tiles > div", has=page.get_by_text(label, exact=True)).locator(".figure")


def test_job_page_tracks_job_from_submission_to_success(
    page, api, operator, create_user, control_plane, namespace, nodes, logs
):
    token, addresses = create_user(ALL_PERMISSIONS).token, []
    page.on("request", lambda request: addresses.append(request.url))
    sign_in(page, api, "not-a-token")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, f"{api}/#/jobs?namespace={namespace}", token)
    expect(page.get_by_text(f"No jobs in {namespace}")).to_be_visible()

    page.get_by_role("link", name="Submit a job").click()
    page.get_by_label("Manifest text").fill(yaml.safe_dump(build_manifest(wokers=4)))
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("spec.wokers")
    page.get_by_label("Manifest text").fill(yaml.safe_dump(build_manifest()))
    page.get_by_role("button", name="Preview").click()
    expect(locate_card(page, "Plan").locator(".node")).to_have_count(4)
    page.get_by_role("button", name="Submit").click()
    expect(locate_phase(page)).to_have_text("Starting")

    with SimulatedTraining(nodes, namespace, "train", 4).run() as training:
        expect(locate_phase(page)).to_have_text("Running")
        training.advance_to_step(40)
        expect(locate_card(page, "Loss").get_by_role("img")).to_be_visible()
        expect(locate_tile(page, "Goodput")).to_have_text("100%")
        diagnosis = locate_card(page, "Diagnosis")
        expect(diagnosis).to_contain_text("Limited by")
        expect(diagnosis.locator("tbody tr").first).to_contain_text("30 ms")
        for text in ("1.9 Gbit/s between racks", "18% compression error", "5\u00d7 plain DDP, measured"):
            expect(diagnosis).to_contain_text(text)
        expect(locate_card(page, "Why this plan")).to_contain_text(training.plan.reasons[0])
        uplink = locate_card(page, "Placement and traffic").locator(".link").first
        expect(uplink).to_have_text(re.compile(f"2 Gbit/s.*{training.plan.levels[1].codec}.*MiB"))
        expect(page.locator(".levels tbody tr").first).to_contain_text(re.compile("320 MiB.*40 MiB.*8\u00d7"))
        page.get_by_role("button", name="rank 3 on").click()
        expect(locate_card(page, "Log")).to_contain_text(training.list_pods()[3]["metadata"]["name"])
        logs.lines.append("10%\r\x1b[32m100%\x1b[0m done")
        expect(locate_card(page, "Log").locator("pre")).to_have_text(re.compile(r"train\s+100% done\s*$"))
        training.step = 60
        training.complete_pods()
        expect(locate_phase(page)).to_have_text("Succeeded")
    expect(locate_card(page, "Step time")).to_contain_text("at step 60")
    expect(locate_card(page, "Events")).to_contain_text("Completed")

    # The operator no longer polls a finished job, so it keeps the recovery that is written here.
    pixel_count = count_painted_pixels(locate_card(page, "Loss"))
    (config_map,) = control_plane.list("ConfigMap", namespace, "rackline.dev/content=history")
    mark = RecoveryMark(0, "NodeLost", step=30, lost_steps=7, seconds=2.5, workers=3, previous_workers=4)
    data = {HISTORY_KEY: replace(read_history(config_map), recoveries=(mark,)).to_json()}
    control_plane.patch("ConfigMap", config_map["metadata"]["name"], {"data": data}, namespace)
    for title in ("Loss", "Step time"):
        expect(locate_card(page, title).get_by_label("Recoveries")).to_have_text(
            "Step 30 NodeLost, 4 to 3 workers, 7 steps lost, 2.5 s to recover"
        )
    wait_until(lambda: count_painted_pixels(locate_card(page, "Loss")) > pixel_count + 50, "the mark")

    job = control_plane.get("TrainingJob", "train", namespace)
    job["status"]["workers"] = 3
    job["status"]["recovery"] |= {"count": 1, "lostSteps": 7, "seconds": 2.5, "goodput": 0.996}
    job["status"]["progress"]["stateMessage"] = "too little shared memory"
    page.route("**/trainingjobs/train", lambda route: route.fulfill(json=job))
    page.reload()
    tiles = {"Workers": "3 of 4", "Goodput": "99.6%", "Lost steps": "7", "Recovery time": "2.5 s"}
    for label, value in tiles.items():
        expect(locate_tile(page, label)).to_have_text(value)
    expect(page.get_by_text("Too little shared memory")).to_be_visible()
    job["status"] |= {"phase": "Queued", "message": "needs 4 workers; position 2 in the queue"}
    page.reload()
    expect(page.locator(".notice").first).to_contain_text("position 2 in the queue")
    expect(locate_tile(page, "Workers")).to_have_text("4")

    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_text("8 of 8 free")).to_have_count(4)
    assert all(address.startswith(api) and token not in address for address in addresses)


def test_job_list_updates_live_and_supports_keyboard(
    page, api, operator, create_user, control_plane, namespace
):
    sign_in(page, api, create_user(TENANT_PERMISSIONS).token)
    expect(page.get_by_text("Live", exact=True)).to_be_visible()
    for number in range(52):
        control_plane.create(build_manifest(f"job-{number:02}", suspend=True), namespace)
    expect(page.get_by_role("button", name="Suspended 52")).to_be_visible()
    page.get_by_role("button", name="Older").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Search").press_sequentially("b-07")
    expect(page.locator("tbody a")).to_have_text(["job-07"])
    page.keyboard.press("Tab")
    control_plane.delete("TrainingJob", "job-51", namespace)
    control_plane.patch("TrainingJob", "job-07", {"spec": {"workers": 5}}, namespace)
    expect(page.locator("tbody .number").first).to_have_text("5")
    page.keyboard.press("Enter")  # The update left the focus on the job's link.
    page.get_by_role("button", name="Resume").press("Enter")
    expect(locate_phase(page)).to_have_text("Queued")
    expect(page.get_by_role("button", name="Suspend", exact=True)).to_be_focused()
    page.keyboard.press("Enter")
    expect(locate_phase(page)).to_have_text("Suspended")
    for key in ("Tab", "Enter", "Tab", "Enter"):  # Delete, past Cancel, and confirm.
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="All 50")).to_be_visible()


def test_markup_in_user_text_is_not_rendered(
    page, api, create_user, control_plane, namespace, nodes, training, logs
):
    logs.lines.append(XSS_MARKUP)
    sign_in(page, f"{api}/#/jobs/{namespace}/train", create_user(ALL_PERMISSIONS).token)
    expect(locate_card(page, "Log")).to_contain_text(XSS_MARKUP)
    job = control_plane.get("TrainingJob", "train", namespace)
    involved_object = {
        "kind": "TrainingJob",
        "namespace": namespace,
        "name": "train",
        "uid": job["metadata"]["uid"],
    }
    event = {
        "metadata": {"name": "markup"},
        "involvedObject": involved_object,
        "reason": XSS_MARKUP,
        "message": XSS_MARKUP,
    }
    control_plane.create({"apiVersion": "v1", "kind": "Event", **event}, namespace)
    nodes.set_pod_waiting(training.list_pods()[1], "ErrImagePull", XSS_MARKUP)
    expect(locate_card(page, "Pods")).to_contain_text(XSS_MARKUP)
    expect(locate_card(page, "Events")).to_contain_text(XSS_MARKUP)
    # Kubernetes allows no markup in a label, but the file of a local run can have it.
    job["metadata"]["labels"] = {"note": XSS_MARKUP}
    job["status"]["message"] = XSS_MARKUP
    page.route("**/trainingjobs/train", lambda route: route.fulfill(json=job))
    page.reload()
    expect(page.get_by_role("group", name="Labels")).to_contain_text(XSS_MARKUP)
    expect(page.locator(".notice").first).to_have_text(XSS_MARKUP)
    assert page.locator("main img, main script").count() == 0


def test_forbidden_sections_name_missing_permission(page, api, create_user, namespace, training):
    sign_in(page, f"{api}/#/jobs/{namespace}/train", create_user(["get trainingjobs"]).token)
    expect(locate_phase(page)).to_have_text("Running")
    expect(locate_card(page, "Log")).to_contain_text("may not list pods")
    expect(locate_card(page, "Placement and traffic")).to_contain_text("may not get configmaps")
    page.get_by_role("button", name="Suspend").click()
    expect(page.get_by_role("alert")).to_contain_text("may not patch trainingjobs")
    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_text("may not list nodes")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()


def test_dashboard_command_authenticates_with_client_certificate(
    page, create_user, namespace, training, tmp_path
):
    tenant = create_user(TENANT_PERMISSIONS, certificate=True)
    with start_service(
        "dashboard", tenant.kubeconfig, tmp_path, "--no-browser", f"-n{namespace}"
    ) as dashboard:
        page.goto(dashboard.url)
        expect(page.get_by_role("banner")).to_contain_text(tenant.name)
        page.get_by_role("link", name="train", exact=True).click()
        expect(locate_card(page, "Log")).to_contain_text("log of")
        page.get_by_role("button", name="Suspend").click()
        expect(locate_phase(page)).to_have_text("Suspended")
        light = page.locator("html").evaluate("root => getComputedStyle(root).backgroundColor")
        page.get_by_role("button", name="light and dark").click()
        expect(page.locator("html")).not_to_have_css("background-color", light)
    expect(page.get_by_text("Reconnecting")).to_be_visible()
