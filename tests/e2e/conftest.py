import functools
import shutil
from pathlib import Path

import pytest

from tests.cluster.kubelet_cluster import KubeletCluster
from tests.cluster.training import AppliedJob, build_pod_template, build_training_job, install_chart
from tests.e2e.workloads import CHART_SETTINGS, TRAINING_ENV


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Four real nodes in two racks with shaped links, and the chart from an image of this checkout.

    It stops after this directory's last test, because even idle kubelets use CPU time.
    """
    directory = tmp_path_factory.mktemp("cluster")
    with KubeletCluster(directory, is_shaped=True, training_env=TRAINING_ENV) as cluster:
        install_chart(cluster, *CHART_SETTINGS)
        yield cluster


@pytest.fixture
def install_custom_chart(cluster):
    """A function that upgrades the chart with other settings than CHART_SETTINGS, for this test only."""
    return functools.partial(install_chart, cluster)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Undo `install_custom_chart`, unless the cluster is about to stop. A rollout takes about 30 s."""
    is_cluster_reused = nextitem and nextitem.path.parent == item.path.parent
    try:
        if is_cluster_reused and "install_custom_chart" in item.funcargs:
            install_chart(item.funcargs["cluster"], *CHART_SETTINGS)
    finally:
        yield


@pytest.fixture
def control_plane(cluster):
    """Overrides the root fixture, so that `namespace` is created in this tier's cluster."""
    return cluster


@pytest.fixture
def submit_job(cluster, namespace, tmp_path):
    """A function that applies a job running `command`, with `tmp_path` as its shared volume."""
    shutil.copy(Path(__file__).with_name("throttled_char_lm.py"), tmp_path)

    def submit_job(command, grace_seconds=30, **spec):
        template = build_pod_template(cluster, command, tmp_path)
        template["spec"]["terminationGracePeriodSeconds"] = grace_seconds
        return AppliedJob(cluster, namespace, build_training_job(template, **spec))

    return submit_job
