"""Builds a TrainingJob, with the conversion steps that PyTorchJob and TrainJob share."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rackline.cli.kubeflow.fields import PartialModel, find_unmapped_fields
from rackline.planner.device_claims import has_device_claims
from rackline.planner.resources import count_gpus
from rackline.spec import labels
from rackline.spec.base import API_VERSION, KIND, Object
from rackline.spec.job import TrainingJob
from rackline.spec.loading import InputError, load_job
from rackline.spec.quantity import parse_integer_quantity
from rackline.spec.validation import validate_against_schema
from rackline.worker.commands import is_launcher_command

_FOREIGN_LABEL_PATTERN = re.compile(
    r"(?:training\.kubeflow\.org|jobset\.sigs\.k8s\.io|batch\.kubernetes\.io)/[\w-]+"
)
_NPROC_FLAG_PATTERN = re.compile(r"--nproc[-_]per[-_]node[= ]+[\"']?(\w+)")
_PYTHON_PATTERN = re.compile(r"\bpython[\d.]*\s")
_TORCHRUN_PORTS = (29400, 29500)


@dataclass
class JobBuilder:
    """Accumulates the manifest and the warnings of one conversion. `source` prefixes error messages."""

    source: str
    metadata: Object = field(default_factory=dict)
    spec: Object = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def trainer(self) -> Object:
        container: Object = self.spec["template"]["spec"]["containers"][0]
        return container

    @property
    def command(self) -> list[str]:
        return [*(self.trainer.get("command") or ()), *(self.trainer.get("args") or ())]

    @property
    def _has_launcher_command(self) -> bool:
        return bool(self.trainer.get("command")) and is_launcher_command(self.command)

    def build_error(self, path: str, problem: str) -> InputError:
        return InputError(f"{self.source}: {path}: {problem}")

    def warn_about_unmapped_fields(self, fields: PartialModel, owner: str = "") -> None:
        self.warnings += [
            f"{owner}{path} is left out: Rackline has no such setting"
            for path in find_unmapped_fields(fields)
        ]

    def check_template(self, template: Object, path: str) -> None:
        for field_path, problem in validate_against_schema(template, "V1PodTemplateSpec", path):
            raise self.build_error(field_path, problem)
        if not (template.get("spec") or {}).get("containers"):
            raise self.build_error(f"{path}.spec.containers", "is required; add the training container")

    def set_template(self, template: Object, trainer_name: str) -> None:
        """Set the pod template, moving the container `trainer_name` to index 0, where Rackline expects it."""
        template["spec"]["containers"].sort(key=lambda container: container["name"] != trainer_name)
        template["spec"].pop("restartPolicy", None)
        self.spec["template"] = template
        if not self.trainer.get("command"):
            self.warnings.append(
                "the training container has no command, so its gradients will not be tuned; "
                "copy the image's ENTRYPOINT into command"
            )

    def set_process_count(self, requested: int | str | None) -> None:
        """Preserve the number of processes in a pod. `requested` is the value that Kubeflow gave torchrun."""
        command_line, configured = " ".join(self.command), requested
        if flag := _NPROC_FLAG_PATTERN.search(command_line):
            requested = flag[1]
        if str(requested or "auto") in ("auto", "gpu") and self._has_only_claimed_devices():
            self._set_process_count_from_claims(command_line)
            return
        count = self._resolve_process_count(str(requested or "auto"))
        if not self._has_launcher_command and _PYTHON_PATTERN.search(command_line):
            if count > 1 and (requested or count_gpus(self._validate_job())):
                self.warnings.append(
                    "the command runs once in each pod, as it did under Kubeflow; if the script starts no "
                    f"processes of its own, set processesPerWorker: {count} to have Rackline start them"
                )
            count = 1
        elif count > 1 and not self._has_launcher_command:
            self.warnings.append(
                f"processesPerWorker is {count}, assuming that the command ends in torchrun; "
                "if not, set it to 1"
            )
        self.spec["processesPerWorker"] = count
        if str(configured).isdecimal():
            self.warn_about_changed_variable("PET_NPROC_PER_NODE", int(str(configured)), count)

    def warn_about_changed_variable(self, name: str, old: int, new: int) -> None:
        """Warn if `name` changes. A launcher resets it, so then only a reference in the manifest matters."""
        if old != new and (not self._has_launcher_command or name in json.dumps(self.spec["template"])):
            self.warnings.append(f"{name} was {old} under Kubeflow, and is now {new}")

    def set_port(self, port: int) -> None:
        """Keep the rendezvous `port`, which a script may hard-code, and open the other declared ports."""
        self.spec["port"] = port
        declared = {
            entry["containerPort"]
            for container in self.spec["template"]["spec"]["containers"]
            for entry in container.get("ports") or ()
        }
        if open_ports := sorted(declared - {port, port + 1, port + 2, *_TORCHRUN_PORTS}):
            self.spec["networkPolicy"] = {"openPorts": open_ports}

    def replace_first_host(self, first_pod_suffix: str, any_pod_suffix: str) -> None:
        """Replace rank 0's host name in the command. Both arguments are patterns of a pod name's suffix."""
        name = re.escape(self.metadata.get("name", ""))
        host = re.compile(
            rf"(?:(?<=://)|(?<![\w./-])){name}-{first_pod_suffix}(?:\.[a-z0-9-]+)*(?=[:\s\"']|$)"
        )
        for field_name in ("command", "args"):
            if any(map(host.search, arguments := self.trainer.get(field_name) or ())):
                self.trainer[field_name] = [host.sub("$(MASTER_ADDR)", argument) for argument in arguments]
                self.warnings.append(f"the first pod's host name in {field_name} is now $(MASTER_ADDR)")
        for referenced_name in sorted(
            set(re.findall(rf"\b{name}-{any_pod_suffix}", json.dumps(self.spec["template"])))
        ):
            self.warnings.append(f"no pod will be called {referenced_name}; rank 0's host is in MASTER_ADDR")

    def build(self) -> Object:
        """Return the TrainingJob manifest, or raise `InputError` if it is invalid."""
        # Kubeflow has neither limit, and the defaults would end a long download or a long wait for data.
        self.spec |= {"startupDeadlineSeconds": 0, "stallTimeoutSeconds": 0}
        self.warnings += find_foreign_label_warnings(self.spec["template"])
        if self._validate_job().delegate == "kueue":
            # Kueue clears a Kubeflow job's suspend on admission. For a TrainingJob it gates the pods instead.
            self.spec.pop("suspend", None)
        return self._build_manifest()

    def _build_manifest(self) -> Object:
        settings = {key: value for key, value in self.spec.items() if value is not None and key != "template"}
        spec = {**settings, "template": self.spec["template"]}
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": self.metadata, "spec": spec}

    def _validate_job(self) -> TrainingJob:
        return load_job(self._build_manifest(), f"{self.source}, as a {KIND}")

    def _has_only_claimed_devices(self) -> bool:
        """Return whether the trainer has DRA claims and requests no GPU as an extended resource."""
        return has_device_claims(self.trainer) and not count_gpus(self._validate_job())

    def _set_process_count_from_claims(self, command_line: str) -> None:
        if not self._has_launcher_command and _PYTHON_PATTERN.search(command_line):
            self.spec["processesPerWorker"] = 1
            self.warnings.append(
                "the command runs once in each pod, as it did under Kubeflow; if the script starts no "
                "processes of its own, remove processesPerWorker to have Rackline start one per claimed GPU"
            )
        elif not self.trainer.get("command"):
            self.warnings.append("set processesPerWorker to the number of GPUs in the resource claims")

    def _resolve_process_count(self, requested: str) -> int:
        if requested.isdecimal():
            return int(requested)
        if requested not in ("auto", "cpu", "gpu"):
            raise self.build_error(
                "the processes per node", f"expected a number, auto, cpu or gpu; found {requested!r}"
            )
        if requested != "cpu" and (gpu_count := count_gpus(self._validate_job())):
            return gpu_count
        resources = self.trainer.get("resources") or {}
        amounts = (resources.get("requests") or {}) | (resources.get("limits") or {})
        return max(1, parse_integer_quantity(amounts.get("cpu", 1)))


def find_foreign_label_warnings(document: Object) -> Iterator[str]:
    """Yield a warning for each Kubeflow, JobSet or Job label that `document` refers to."""
    for label in sorted(set(_FOREIGN_LABEL_PATTERN.findall(json.dumps(document)))):
        yield f"Rackline does not set {label} on pods; it sets {labels.JOB} and {labels.INDEX}"
