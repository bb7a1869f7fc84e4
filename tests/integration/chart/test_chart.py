"""The chart on a real API server. tests/e2e runs its pods."""

import asyncio
import base64
import shutil
import ssl
from functools import partial
from importlib.metadata import version

import pytest
import yaml

from rackline.kube.client import connect
from rackline.server.certificates import load_tls_context_from_secret
from rackline.spec.crd import build_crd
from rackline.spec.loading import InputError
from tests.cluster import ControlPlane, wait_until
from tests.cluster.images import REPOSITORY

CHART_DIRECTORY = REPOSITORY / "charts" / "rackline"
CRD_NAME = "trainingjobs.rackline.dev"
GENERATED_SECRET = "rackline-api-generated-tls"
BACKEND_PROTOCOL = "nginx.ingress.kubernetes.io/backend-protocol"
RESTRICTED_LABELS = {"pod-security.kubernetes.io/enforce": "restricted"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A separate control plane, because the chart must own the CRD."""
    with ControlPlane(tmp_path_factory.mktemp("chart")) as cluster:
        yield cluster


@pytest.fixture
def release_namespace(cluster):
    name = cluster.create_namespace(RESTRICTED_LABELS)
    yield name
    cluster.helm("uninstall", "rackline", "--namespace", name, "--ignore-not-found")
    cluster.kubectl("delete", "crd", CRD_NAME, "--ignore-not-found")


def install_chart(cluster, release_namespace, *settings, chart=CHART_DIRECTORY, check=True):
    flags = [f"--set={setting}" for setting in ("image.repository=example.test/rackline", *settings)]
    return cluster.helm(
        "upgrade", "--install", "rackline", chart, "--namespace", release_namespace, *flags, check=check
    )


def is_allowed(cluster, user, verb, resource, namespace=None, name=None):
    """Return whether RBAC allows the request. `resource` is written as trainingjobs/status.rackline.dev."""
    path, _, group = resource.partition(".")
    resource, _, subresource = path.partition("/")
    attributes = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    spec = {"user": user, "resourceAttributes": attributes | {"namespace": namespace, "name": name}}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}}
    return cluster.create(review | {"spec": spec})["status"]["allowed"]


def get_service_accounts(release_namespace):
    return [
        f"system:serviceaccount:{release_namespace}:rackline-{component}" for component in ("operator", "api")
    ]


def test_chart_crd_matches_generated_crd():
    assert yaml.safe_load((CHART_DIRECTORY / "files" / "crd.yaml").read_text()) == build_crd(), (
        "run `make crd`"
    )


def test_chart_version_matches_package_version():
    chart = yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version("rackline")


def test_chart_passes_helm_lint(cluster):
    assert (
        "0 chart(s) failed"
        in cluster.helm("lint", "--strict", CHART_DIRECTORY, "--set=image.repository=x").stdout
    )


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("image.repository=", "image.repository"),
        ("operator.replica=3", "replica"),
        ("api.nodeLossSeconds=3", "nodeLossSeconds"),
        ("operator.replicas=many", "/operator/replicas"),
        ("jobnamespace=team", "jobnamespace"),
        ("jobNamespace=Team", "/jobNamespace"),
        ("topology.level[0].name=rack", "level"),
        ("topology.bandwidths[0].level=rack,topology.bandwidths[0].bandwidth=25Gbps", "25Gbps"),
        ("ingress.enabled=true", "ingress.host"),
    ],
)
def test_invalid_value_is_rejected_with_its_name(cluster, setting, expected_message):
    result = install_chart(cluster, "default", setting, check=False)
    assert result.returncode == 1
    assert expected_message in result.stderr


def test_pods_with_all_options_pass_restricted_admission(cluster, release_namespace):
    install_chart(
        cluster,
        release_namespace,
        f"image.digest=sha256:{'0' * 64},image.pullSecrets={{one,two}}",
        "ingress.enabled=true,ingress.host=rackline.example.test,ingress.tlsSecretName=public",
        "api.tlsSecretName=internal,api.replicas=1,api.nodeSelector.pool=system",
        "operator.extraEnv[0].name=A,operator.extraEnv[0].value=b,operator.tolerations[0].operator=Exists",
        "topology.levels[0].name=rack,topology.levels[0].label=rack,podSecurityContext.runAsUser=null",
    )
    wait_until(lambda: len(cluster.list("Pod", release_namespace)) == 3, "two operators and one API")
    (api,) = cluster.list("Pod", release_namespace, "app.kubernetes.io/component=api")
    assert api["spec"]["nodeSelector"] == {"pool": "system"}
    assert api["spec"]["containers"][0]["image"] == f"example.test/rackline@sha256:{'0' * 64}"
    assert api["spec"]["containers"][0]["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    assert "runAsUser" not in api["spec"]["securityContext"]
    (ingress,) = cluster.list("Ingress", release_namespace)
    assert ingress["spec"]["tls"] == [{"hosts": ["rackline.example.test"], "secretName": "public"}]
    # A budget on a single replica would protect nothing.
    (budget,) = cluster.list("PodDisruptionBudget", release_namespace)
    assert budget["metadata"]["name"] == "rackline-operator"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], {BACKEND_PROTOCOL: "HTTPS"}),
        (["--set=api.tlsSecretName=internal"], {BACKEND_PROTOCOL: "HTTPS"}),
        (
            [
                "--set=api.tlsSecretName=internal",
                f'--set-json=ingress.annotations={{"{BACKEND_PROTOCOL}":"AUTO_HTTP"}}',
            ],
            {BACKEND_PROTOCOL: "AUTO_HTTP"},
        ),
    ],
)
def test_ingress_uses_https_backend(cluster, settings, expected):
    common_flags = [
        "--set=image.repository=x,ingress.enabled=true,ingress.host=a.test",
        "-s",
        "templates/ingress.yaml",
    ]
    ingress = yaml.safe_load(cluster.helm("template", CHART_DIRECTORY, *common_flags, *settings).stdout)
    assert ingress["metadata"].get("annotations") == expected
    (path,) = ingress["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"]["port"] == {"name": "https"}


def test_service_accounts_have_least_privilege(cluster, release_namespace):
    install_chart(cluster, release_namespace)
    operator, api = get_service_accounts(release_namespace)
    wait_until(lambda: is_allowed(cluster, operator, "create", "pods", "default"))
    for account in (operator, api):
        assert not is_allowed(cluster, account, "get", "secrets", release_namespace)
        assert not is_allowed(cluster, account, "create", "pods/exec", "default")
        assert not is_allowed(cluster, account, "patch", "nodes")
        assert not is_allowed(cluster, account, "patch", "trainingjobs.rackline.dev", "default")
        assert not is_allowed(cluster, account, "create", "leases.coordination.k8s.io", "default")
    assert not is_allowed(cluster, api, "create", "pods", "default")
    assert not is_allowed(cluster, api, "get", "pods/log", "default")


def test_only_api_can_access_generated_secret(cluster, release_namespace):
    install_chart(cluster, release_namespace)
    operator, api = get_service_accounts(release_namespace)
    for verb in ("get", "update"):
        wait_until(partial(is_allowed, cluster, api, verb, "secrets", release_namespace, GENERATED_SECRET))
        assert not is_allowed(cluster, api, verb, "secrets", release_namespace, "other")
        assert not is_allowed(cluster, api, verb, "secrets", "default", GENERATED_SECRET)
        assert not is_allowed(cluster, operator, verb, "secrets", release_namespace, GENERATED_SECRET)
    for verb in ("create", "list", "watch"):
        assert not is_allowed(cluster, api, verb, "secrets", release_namespace)


def test_helm_template_output_is_deterministic(cluster):
    first, second = (
        cluster.helm("template", CHART_DIRECTORY, "--set=image.repository=x").stdout for _ in range(2)
    )
    assert first == second


def test_custom_certificate_serves_https_on_port_8080_without_secret_access(cluster, release_namespace):
    install_chart(cluster, release_namespace, "api.tlsSecretName=internal", "api.serviceAnnotations.tls=on")
    service = cluster.get("Service", "rackline-api", release_namespace)
    ports = [(port["port"], port["targetPort"], port["appProtocol"]) for port in service["spec"]["ports"]]
    assert ports == [(8080, "http", "https"), (8443, "http", "https")]
    assert service["metadata"]["annotations"]["tls"] == "on"
    assert cluster.get("Secret", GENERATED_SECRET, release_namespace) is None
    _, api = get_service_accounts(release_namespace)
    assert not is_allowed(cluster, api, "get", "secrets", release_namespace, GENERATED_SECRET)


async def load_generated_certificate(kubeconfig, namespace):
    """Run the certificate step of one API replica's start-up."""
    async with connect(str(kubeconfig)) as kube:
        kube.namespace = namespace
        return await load_tls_context_from_secret(kube, GENERATED_SECRET, ["localhost"])


async def verify_tls_handshake(server_context, ca_certificate):
    """Raise SSLCertVerificationError unless `ca_certificate` verifies the certificate of `server_context`."""
    client_context = ssl.create_default_context(cadata=ca_certificate)
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=server_context)
    async with server:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(*address, ssl=client_context, server_hostname="localhost")
        writer.close()


async def test_generated_certificate_is_shared_by_replicas_and_persists_across_upgrades(
    cluster, release_namespace
):
    def read_secret_data():
        return cluster.get("Secret", GENERATED_SECRET, release_namespace)["data"]

    install_chart(cluster, release_namespace)
    _, api = get_service_accounts(release_namespace)
    wait_until(partial(is_allowed, cluster, api, "update", "secrets", release_namespace, GENERATED_SECRET))
    kubeconfig = cluster.create_service_account_kubeconfig("rackline-api", release_namespace)
    replicas = [load_generated_certificate(kubeconfig, release_namespace) for _ in range(4)]
    server_contexts = await asyncio.gather(*replicas)
    original_data = read_secret_data()
    for server_context in server_contexts:
        await verify_tls_handshake(server_context, base64.b64decode(original_data["ca.crt"]).decode())

    install_chart(cluster, release_namespace, "image.tag=next")
    assert read_secret_data() == original_data

    # GitOps tools apply rendered manifests, on the client or the server side.
    template_flags = ["--set=image.repository=x", "--show-only=templates/api-tls-secret.yaml"]
    manifest = cluster.helm(
        "template", "rackline", CHART_DIRECTORY, "-n", release_namespace, *template_flags
    ).stdout
    for apply_flags in ([], ["--server-side", "--force-conflicts"]):
        cluster.kubectl("apply", "--filename=-", *apply_flags, input=manifest)
    await load_generated_certificate(kubeconfig, release_namespace)
    assert read_secret_data() == original_data


async def test_invalid_secret_data_is_reported_and_not_overwritten(cluster):
    namespace = cluster.create_namespace()
    cluster.kubectl(
        "create", "secret", "generic", GENERATED_SECRET, "-n", namespace, "--from-literal=tls.crt=x"
    )
    with pytest.raises(InputError, match=f"Secret {namespace}/{GENERATED_SECRET}: expected a PEM"):
        await load_generated_certificate(cluster.kubeconfig, namespace)
    assert cluster.get("Secret", GENERATED_SECRET, namespace)["data"] == {"tls.crt": "eA=="}


def test_job_namespace_limits_permissions_to_that_namespace(cluster, release_namespace):
    job_namespace = cluster.create_namespace()
    install_chart(cluster, release_namespace, f"jobNamespace={job_namespace}")
    for account in get_service_accounts(release_namespace):
        for resource in ("pods", "trainingjobs.rackline.dev"):
            wait_until(partial(is_allowed, cluster, account, "list", resource, job_namespace))
            assert not is_allowed(cluster, account, "list", resource, "default")


def test_default_roles_aggregate_training_job_permissions(cluster, release_namespace):
    install_chart(cluster, release_namespace)
    for role in ("view", "edit", "admin"):
        cluster.kubectl(
            "create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}", "-n", release_namespace
        )
        wait_until(partial(is_allowed, cluster, role, "list", CRD_NAME, release_namespace))
    for role in ("edit", "admin"):
        wait_until(partial(is_allowed, cluster, role, "create", CRD_NAME, release_namespace))
        assert not is_allowed(cluster, role, "patch", "trainingjobs/status.rackline.dev", release_namespace)
    assert not is_allowed(cluster, "view", "create", CRD_NAME, release_namespace)


def test_upgrade_updates_crd_and_uninstall_keeps_jobs(cluster, release_namespace, tmp_path):
    previous_chart, previous_crd = shutil.copytree(CHART_DIRECTORY, tmp_path / "chart"), build_crd()
    previous_crd["spec"]["names"]["shortNames"] = ["earlier"]
    (previous_chart / "files" / "crd.yaml").write_text(yaml.safe_dump(previous_crd))
    install_chart(cluster, release_namespace, chart=previous_chart)
    cluster.kubectl("wait", f"crd/{CRD_NAME}", "--for=condition=Established")
    cluster.kubectl(
        "apply", "-n", release_namespace, "-f", REPOSITORY / "workloads" / "examples" / "char-lm.yaml"
    )

    install_chart(cluster, release_namespace)
    assert cluster.get("CustomResourceDefinition", CRD_NAME)["spec"]["names"]["shortNames"] == ["tj"]

    cluster.helm("uninstall", "rackline", "--namespace", release_namespace)
    assert "deletionTimestamp" not in cluster.get("CustomResourceDefinition", CRD_NAME)["metadata"]
    install_chart(cluster, release_namespace)
    assert cluster.get("TrainingJob", "char-lm", release_namespace)
