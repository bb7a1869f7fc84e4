"""The ValidatingAdmissionPolicy that keeps a job's gang fields immutable unless the job is suspended.

Client-side apply drops keys whose value is null and server-side apply keeps them, so the two store different
objects for one manifest. The CRD's transition rules cannot look inside the pod template, and report that
difference as a change. This policy treats a null as an absent key, and the chart installs it in place of
those rules from Kubernetes 1.33, which has the two-variable comprehensions that it needs.
"""

import yaml

from rackline.spec.base import GROUP, PLURAL, VERSION, Object
from rackline.spec.job import IMMUTABLE_FIELDS
from rackline.spec.rules import IMMUTABILITY_MESSAGE

_MAX_DEPTH = 12
"""The depth of the deepest pod template field. CEL has no recursion, so the comparison is unrolled."""


def build_update_policy() -> list[Object]:
    """Return the ValidatingAdmissionPolicy and its binding."""
    name = f"{PLURAL}.{GROUP}"
    new_value, old_value = (f"dyn({root}.spec[?field].orValue(null))" for root in ("object", "oldObject"))
    changed_fields = f"{list(IMMUTABLE_FIELDS)}.filter(field, !{_build_equality(new_value, old_value)})"
    rule = {"apiGroups": [GROUP], "apiVersions": [VERSION], "operations": ["UPDATE"], "resources": [PLURAL]}
    validation = {
        "expression": "object.spec.suspend || oldObject.spec.suspend || size(variables.changedFields) == 0",
        "messageExpression": f"variables.changedFields[0] + ' {IMMUTABILITY_MESSAGE}'",
    }
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "variables": [{"name": "changedFields", "expression": changed_fields}],
            "validations": [validation],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    return [
        {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": name},
            "spec": spec,
        }
        for kind, spec in specs.items()
    ]


def _build_equality(new: str, old: str, depth: int = 0) -> str:
    """Return CEL that is true if the JSON values `new` and `old` are equal except for null-valued keys."""
    if depth == _MAX_DEPTH:
        return f"({new} == {old})"
    key, value = f"k{depth}", f"v{depth}"
    are_maps = f"type({new}) == map && type({old}) == map"
    has_old_keys = f"{old}.all({key}, {value}, {value} == null || {key} in {new})"
    are_same_size_lists = f"type({new}) == list && type({old}) == list && size({new}) == size({old})"
    is_new_key = f"type({old}) == map && !({key} in {old})"
    is_entry_equal = _build_equality(value, f"{old}[{key}]", depth + 1)
    return (
        f"({new} == {old} || ({are_maps} && {has_old_keys} || {are_same_size_lists})"
        f" && {new}.all({key}, {value}, {is_new_key} ? {value} == null : {is_entry_equal}))"
    )


if __name__ == "__main__":
    print(yaml.safe_dump_all(build_update_policy(), sort_keys=False, width=110), end="")
