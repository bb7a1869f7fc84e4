import pytest

from rackline.worker.references import defer_rank_references, expand_references, resolve_rank_references


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("part-$(RANK)", "part-3"),
        ("$$(RANK)", "$(RANK)"),
        ("$$$(RANK)", "$3"),
        ("$(SHARD)/$(UNKNOWN)", "shard-3/$(UNKNOWN)"),
        ("$(SECRET)", "a$$b$(RANK)"),
        ("$(MASTER_PORT)", "1234"),
        ("$RANK $(RANK", "$RANK $(RANK"),
    ],
)
def test_rank_references_follow_kubernetes_escaping_rules(value, expected):
    values = {"SHARD": "shard-$(RANK)", "MASTER_PORT": "1234", "VALUE": value}
    container = {"env": [{"name": name, "value": text} for name, text in values.items()], "args": [value]}
    deferred = defer_rank_references(container)
    variables = {"SECRET": "a$$b$(RANK)"}
    for entry in deferred["env"]:
        variables[entry["name"]] = expand_references(entry["value"], variables)
    ranks = {"RANK": "3", "MASTER_PORT": "29500"}
    assert resolve_rank_references(variables["VALUE"], ranks) == expected
    assert resolve_rank_references(expand_references(deferred["args"][0], variables), ranks) == expected
    assert container["env"][-1]["value"] == value
