"""A new install is led to `condense` in a dry run."""

import yaml

from tests.deploy.charts import CHART, helm, one, render
from tests.support.server import sidecar

STARTER = {"default": {"rules": [{"type": "condense", "dry_run": True}]}}
BY_LOG = {"default": {"rules": [{"type": "deduplicate", "fields": ["log"], "window": "60s"}]}}


def notes(values):
    done = helm("install", "logs", CHART, "--dry-run=client", values=values)
    assert done.returncode == 0, done.stderr
    return done.stdout.partition("\nNOTES:")[2]


def test_the_notes_lead_from_no_rule_to_a_dry_run_and_then_to_going_live():
    (offered,) = (line for line in notes({}).splitlines() if line.startswith("  tenants:"))
    assert yaml.safe_load(offered) == {"tenants": STARTER}
    in_dry_run = notes({"tenants": STARTER | {"shop": {"rules": [{"type": "condense"}]}, "idle": {}}})
    assert 'would drop: "default".\nTo go live, remove `dry_run: true`' in in_dry_run
    assert "dry" not in notes({"tenants": BY_LOG})
    assert "To go live" in notes({"mode": "none", "overlay": "vector", "tenants": STARTER})


def test_condense_and_exempt_reach_the_server_and_need_no_volume(tmp_path):
    audit, refund = {"field": "audit", "equals": True}, {"any": [{"field": "log", "matches": "refund"}]}
    tenants = {"shop": {"exempt": refund, "rules": [{"type": "condense", "errors": "pass"}]}}
    values = {"config": {"exempt": audit}, "tenants": tenants, "persistence": {"enabled": False}}
    files = one(render(values), "ConfigMap")["data"]
    assert yaml.safe_load(files["chart-server.yaml"])["exempt"] == audit
    assert yaml.safe_load(files["chart-tenants.yaml"])["tenants"] == tenants
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert b"tenants: 1, rules: 1" in sidecar("check", "-c", tmp_path, env={"SIDECAR_ADMIN_TOKEN": "t0ken"}).stdout
