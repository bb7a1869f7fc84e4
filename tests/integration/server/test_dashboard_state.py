"""The dashboard keeps its state across navigation, and shows no stale or misleading state."""

import re

import pytest
from playwright.sync_api import expect

from rackline.lifecycle.names import get_history_config_map_name
from rackline.spec.job import TrainingJob
from tests.cluster import wait_until
from tests.integration.server.browser import locate_card, locate_phase, sign_in
from tests.integration.server.harness import ALL_PERMISSIONS, TENANT_PERMISSIONS, User, build_manifest

pytestmark = pytest.mark.slow


def test_double_click_suspends_once_and_hides_placement(
    page, api, create_user, control_plane, namespace, nodes, training
):
    requests = []
    page.on("request", lambda request: request.method == "POST" and requests.append(request.url))
    sign_in(page, f"{api}/#/jobs/{namespace}/train", create_user(TENANT_PERMISSIONS).token)
    expect(page.locator(".tiles")).to_contain_text("in 2 racks")
    with nodes.run_kubelet_loop(start=False):
        pending_label = page.get_by_role("button", name="Suspend").evaluate(
            """async button => {
                button.click();
                await new Promise(resolve => setTimeout(resolve, 200));
                button.click();
                return button.textContent;
            }"""
        )
        assert pending_label == "Suspending…"
        expect(page.get_by_role("button", name="Resume")).to_be_enabled()
        expect(locate_phase(page)).to_have_text("Suspended")
        assert [url.rpartition("/")[2] for url in requests] == ["suspend"]
        assert control_plane.get("TrainingJob", "train", namespace)["spec"]["suspend"]
        expect(locate_card(page, "Placement and traffic")).to_contain_text("Not placed")
        expect(page.locator(".tiles")).not_to_contain_text("in 2 racks")
        expect(locate_card(page, "Why this plan")).to_have_count(0)
        expect(locate_card(page, "Pods")).to_have_count(0)


def test_submit_draft_persists_across_navigation_and_reload_and_file_reopens(
    page, api, create_user, tmp_path
):
    sign_in(page, f"{api}/#/submit?namespace=linked", create_user(TENANT_PERMISSIONS).token)
    manifest_input, namespace_input = page.get_by_label("Manifest text"), page.get_by_label("Namespace")
    expect(namespace_input).to_have_value("linked")
    manifest_input.fill("# draft")
    namespace_input.fill("edited")
    page.get_by_role("link", name="Cluster").click()
    expect(page.get_by_role("heading", name="Cluster")).to_be_visible()
    for navigate in (page.go_back, page.reload):
        navigate()
        expect(manifest_input).to_have_value("# draft")
        expect(namespace_input).to_have_value("edited")

    path = tmp_path / "job.yaml"
    for text in ("# first", "# corrected"):
        path.write_text(text)
        page.locator("input[type=file]").set_input_files(path)
        expect(manifest_input).to_have_value(text)
        # Playwright always fires the change event. A browser fires it only if the selection differs.
        expect(page.locator("input[type=file]")).to_have_value("")


def test_list_url_restores_namespace_filters_and_page(page, api, create_user, control_plane, namespace):
    for name in [*(f"bert-{index:02}" for index in range(52)), "vit"]:
        control_plane.create(build_manifest(name, suspend=True), namespace)
    sign_in(page, api, create_user(TENANT_PERMISSIONS).token)
    expect(page.get_by_role("button", name="All 53")).to_be_visible()
    page.get_by_label("Search").fill("bert")
    expect(page.get_by_role("button", name="All 52")).to_be_visible()
    page.get_by_role("button", name="Older").click()
    expect(page.locator("tbody a")).to_have_count(2)
    names, url = page.locator("tbody a").all_inner_texts(), page.url
    page.locator("tbody a").first.click()
    expect(page.get_by_role("heading", name=names[0])).to_be_visible()
    page.go_back()
    expect(page.locator("tbody a")).to_have_text(names)
    expect(page.get_by_text("Page 2")).to_be_visible()

    colleague = User(control_plane, "default", ["list trainingjobs *"])
    other_page = page.context.new_page()
    sign_in(other_page, url, colleague.token)
    expect(other_page.locator("tbody a")).to_have_text(names)
    expect(other_page.get_by_label("Search")).to_have_value("bert")


def test_admin_can_select_other_namespace_and_selection_persists(page, api, control_plane, namespace):
    control_plane.create(build_manifest("elsewhere", suspend=True), namespace)
    admin = User(control_plane, "default", ["list trainingjobs *", "watch trainingjobs *"])
    with admin.create_http_client(api) as http:
        wait_until(lambda: namespace in http.get("/namespaces").json()["jobCounts"])
    sign_in(page, api, admin.token)
    expect(page.get_by_role("link", name="elsewhere")).to_be_visible()
    expect(page.get_by_label("Namespace")).to_have_value("*")
    page.get_by_label("Namespace").select_option(label=f"{namespace} (1)")
    expect(page).to_have_url(re.compile(f"namespace={namespace}"))
    page.goto("about:blank")
    page.goto(api)
    expect(page.get_by_label("Namespace")).to_have_value(namespace)


def test_cluster_page_shows_each_nodes_utilization_and_pods(
    page, api, create_user, control_plane, namespace, nodes
):
    nodes.add_node("gpu-node", "r0", resources={"nvidia.com/gpu": "4"})
    nodes.add_node("cpu-node", "r0")
    pods = [
        ("notebook", "gpu-node", {"nvidia.com/gpu": "3"}),
        ("database", "cpu-node", {"cpu": "8"}),
        *((f"agent-{index}", "cpu-node", {}) for index in range(6)),
    ]
    for name, node, limits in pods:
        spec = {
            "nodeName": node,
            "containers": [{"name": "main", "image": "a", "resources": {"limits": limits}}],
        }
        control_plane.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}, namespace
        )
    sign_in(page, f"{api}/#/cluster", create_user(ALL_PERMISSIONS).token)
    cpu_node, gpu_node = (page.locator(".node", has_text=name) for name in ("cpu-node", "gpu-node"))
    for selected_resource in ("", "nvidia.com/gpu"):
        page.get_by_label("Show").select_option(selected_resource)
        expect(cpu_node).to_contain_text(
            re.compile(f"CPU cores: 0 of 8 free.*{namespace}/database.*and 2 more")
        )
        expect(cpu_node.locator(".meter > div")).to_have_attribute("style", "width: 100%;")
        expect(gpu_node).to_contain_text(re.compile(f"nvidia.com/gpu: 1 of 4 free.*{namespace}/notebook"))
    page.reload()
    expect(page.get_by_label("Show")).to_have_value("nvidia.com/gpu")


def test_compare_page_overlays_curves_of_selected_jobs(
    page, api, create_user, control_plane, namespace, training
):
    training.advance_to_step(30)
    job = TrainingJob.from_object(control_plane.get("TrainingJob", "train", namespace))
    history = wait_until(lambda: control_plane.get("ConfigMap", get_history_config_map_name(job), namespace))
    baseline = TrainingJob.from_object(
        control_plane.create(build_manifest("baseline", suspend=True), namespace)
    )
    control_plane.create(history | {"metadata": {"name": get_history_config_map_name(baseline)}}, namespace)
    sign_in(page, api, create_user(TENANT_PERMISSIONS).token)
    for count, name in enumerate(("train", "baseline"), 1):
        page.get_by_label(f"Compare {name}").click()
        expect(page.get_by_role("link", name=f"Compare {count}")).to_be_visible()
    page.get_by_role("link", name="Compare 2").click()
    expected_legend = [re.compile(f"{namespace}/{name} .* at step \\d+") for name in ("train", "baseline")]
    for title in ("Loss", "Step time"):
        expect(locate_card(page, title).locator("canvas")).to_have_count(1)
        expect(locate_card(page, title).get_by_role("listitem")).to_have_text(expected_legend)
    control_plane.delete("TrainingJob", "baseline", namespace)
    page.reload()
    expect(page.locator("tbody tr").last).to_contain_text("not found")
    expect(locate_card(page, "Loss").get_by_role("listitem").first).to_have_text(expected_legend[0])


def test_failure_card_shows_whole_log_only_with_pod_log_permission(
    page, api, create_user, namespace, nodes, training, logs
):
    logs.lines += [f"line {index}" for index in range(2500)]
    failed_pod = training.list_pods()[2]
    nodes.terminate_pod(failed_pod, 1)
    viewer = create_user([permission for permission in TENANT_PERMISSIONS if permission != "get pods/log"])
    sign_in(page, f"{api}/#/jobs/{namespace}/train", viewer.token)
    failure_card = locate_card(page, "Last failure")
    expect(failure_card).to_contain_text("may not get pods/log")
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Token").fill(create_user(TENANT_PERMISSIONS).token)
    page.keyboard.press("Enter")
    expect(failure_card).to_contain_text("line 2499")
    failure_card.get_by_role("button", name="Show the whole log").click()
    expect(failure_card).to_contain_text(f"log of {namespace}/{failed_pod['metadata']['name']}/train")
