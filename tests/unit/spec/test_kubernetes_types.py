from rackline.spec.kubernetes_types import generate_kubernetes_types, load_kubernetes_types


def test_stored_types_match_installed_client():
    assert load_kubernetes_types() == generate_kubernetes_types(), "regenerate kubernetes_types.json"
