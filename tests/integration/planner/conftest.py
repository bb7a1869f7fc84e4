import pytest

from tests.cluster import wait_until


@pytest.fixture
def create_objects(control_plane, namespace):
    """Return a function that creates objects for the duration of the test."""
    namespaced_kinds = (
        "LimitRange",
        "PersistentVolumeClaim",
        "Pod",
        "PodDisruptionBudget",
        "ResourceClaimTemplate",
    )
    cluster_objects = []

    def create_all(*manifests):
        for manifest in manifests:
            kind, name = manifest["kind"], manifest["metadata"]["name"]
            control_plane.create(manifest, namespace if kind in namespaced_kinds else None)
            if kind not in namespaced_kinds:
                cluster_objects.append((kind, name))
            # The controller retries a claim only every 15 s if it has not observed the volume yet.
            if kind == "PersistentVolume":
                wait_for_phase(kind, name, None, "Available")
            elif kind == "PersistentVolumeClaim":
                wait_for_phase(kind, name, namespace, "Bound")

    def wait_for_phase(kind, name, object_namespace, phase):
        wait_until(
            lambda: control_plane.get(kind, name, object_namespace)["status"].get("phase") == phase,
            f"{kind} {name} to be {phase}",
            interval=0.02,
        )

    yield create_all
    for kind, name in cluster_objects:
        control_plane.delete(kind, name)
