"""The metrics, the alerts and the dashboard agree with one another, and with promtool."""

import json
import re
import subprocess
from collections import defaultdict

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.charts import CHART, ROOT, one, render, scenario
from tests.manual.pages import sections
from tests.support.forward import ForwardClient
from tests.support.programs import eventually, free_port, require
from tests.support.server import Server, local

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALERTS = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
ON_CALL = "docs/guides/operating.md"
FROM_PROMETHEUS = {"job", "instance", "namespace"}

# For each alert: series whose values are (healthy, faulty), in promtool's notation of a start and a step.
_RULE = '{tenant="shop", rule="r"}'
FAULTS = {
    "SidecarDown": {"up{}": ("1+0", "0+0")},
    "SidecarNextHopDown": {"sidecar_next_hop_up{}": ("1+0", "0+0")},
    "SidecarTenantStalled": {'sidecar_tenant_stalled_seconds{tenant="shop"}': ("1+0", "0+60")},
    "SidecarStateFolderFailing": {"sidecar_store_failing{}": ("0+0", "1+0")},
    "SidecarStateFolderFilling": {
        "sidecar_store_bytes{}": ("7+0", "9+0"),
        "sidecar_store_budget_bytes{}": ["10+0"] * 2,
    },
    "SidecarDeadLetters": {"sidecar_dead_letters{}": ("0+0", "2+0")},
    "SidecarRetainFolderFailing": {
        'sidecar_retain_failing{place="dir"}': ("0+0", "1+0"),
        'sidecar_retain_failing{place="bucket"}': ["0+0"] * 2,
    },
    "SidecarRetainBucketFailing": {
        'sidecar_retain_failing{place="dir"}': ["0+0"] * 2,
        'sidecar_retain_failing{place="bucket"}': ("0+0", "1+0"),
    },
    "SidecarPushingBack": {
        "sidecar_in_flight_bytes{}": ["10+0"] * 2,
        "sidecar_in_flight_budget_bytes{}": ["10+0"] * 2,
        'sidecar_queue_depth{listener="forward"}': ("0+0", "5+0"),
    },
    "SidecarRefusingSenders": {
        'sidecar_refusals_total{reason="busy"}': ["0+9"] * 2,
        'sidecar_refusals_total{reason="limit"}': ("3+0", "0+1"),
    },
    "SidecarConfigRejected": {"sidecar_config_ok{}": ("1+0", "0+0")},
    "SidecarWaiting": {'sidecar_waiting{reason="configuration"}': ("1+0x2 stale _", "1+0")},
    "SidecarTeamFileBad": {'sidecar_tenant_file_bad{tenant="shop"}': ("1+0x5 stale _", "1+0")},
    "SidecarTenantPausedLong": {'sidecar_tenant_paused_seconds{tenant="shop"}': ("3600+60", "14000+60")},
    "SidecarSharedStoreDown": {"sidecar_shared_up{}": ("1+0", "0+0")},
    "SidecarCpuSaturated": {"process_cpu_seconds_total{}": ("0+40", "0+58")},
    "SidecarTooManyTenants": {
        'sidecar_received_records_total{tenant="shop"}': ["0+9"] * 2,
        'sidecar_received_records_total{tenant="(overflow)"}': ("3+0", "0+1"),
    },
    "SidecarRuleErrors": {f"sidecar_rule_errors_total{_RULE}": ("3+0", "0+1")},
    "SidecarRuleMissingFields": {
        f"sidecar_rule_missing_fields_total{_RULE}": ("0+1", "0+9"),
        f"sidecar_rule_received_records_total{_RULE}": ["0+10"] * 2,
    },
    "SidecarRuleEvicting": {f"sidecar_rule_evictions_total{_RULE}": ("3+0", "0+1")},
}


def promtool(*arguments, stdin=None):
    done = subprocess.run([require("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def exposition(tmp_path_factory):
    """From a server that has every part, and has had a chunk with a repeat."""
    (teams := tmp_path_factory.mktemp("teams")).joinpath("shop.yaml").write_text("oops")
    config = {
        "listen": {"grpc": {}, "forward": {"to": "stdout"}},
        "state": {"dir": "state", "shared": f"redis://{local(free_port())}"},
        "retain": {"dir": "retained"},
        "tenants": {"default": {"rules": [{"type": "deduplicate"}]}, 'a "b" \\ {c}': {"paused": True}},
        "tenants_dir": str(teams),
    }
    server = Server(tmp_path_factory.mktemp("server"), config).start()
    try:
        with ForwardClient(server.port("forward")) as client:
            assert client.send([{"log": "a"}] * 2)
        eventually(lambda: server.metric("retained_oldest_timestamp_seconds"))
        return server.admin("/metrics")[1]
    finally:
        server.kill()


def labels_by_metric(exposition):
    found = defaultdict(set, up=set())
    for sample in (sample for family in text_string_to_metric_families(exposition) for sample in family.samples):
        found[sample.name] |= sample.labels.keys()
    return dict(found)


def test_promtool_accepts_the_metrics(exposition):
    assert promtool("check", "metrics", stdin=exposition) == ""


def test_every_metric_and_label_in_use_exists(exposition):
    known = labels_by_metric(exposition)
    uses = [(target["expr"], target["legendFormat"]) for target in TARGETS]
    uses += [(alert["expr"], alert["annotations"]["summary"]) for alert in ALERTS]
    uses += [(variable["query"], "") for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]
    for query, text in uses:
        metrics = re.findall(r"\b((?:sidecar|process)_\w+|up)\b", query)
        assert metrics and set(metrics) <= known.keys(), query
        for metric, matchers in re.findall(r"(\w+)\{([^}]*)\}", query):
            assert set(re.findall(r"(\w+)[=!]", matchers)) <= known[metric] | FROM_PROMETHEUS, query
        named = re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query)))
        named += re.findall(r"(?:\{\{|\$labels\.)(\w+)", text)
        assert set(named) <= FROM_PROMETHEUS.union(*(known[metric] for metric in metrics)), query


def test_the_manual_names_every_metric_and_alert(exposition):
    pages = (ROOT / "docs/reference/metrics.md").read_text() + (ROOT / ON_CALL).read_text()
    manual = set(re.findall(r"`(\w+)`", pages))
    names = re.findall(r"(?m)^# TYPE sidecar_(\w+)", exposition) + [alert["alert"] for alert in ALERTS]
    assert [name for name in names if name not in manual] == []


def test_the_rendered_dashboard_is_the_file_and_its_queries_parse(tmp_path):
    (data,) = (item["data"] for item in render({"mode": "none", "dashboard": {"enabled": True}}))
    assert json.loads(data["dedup-sidecar.json"]) == DASHBOARD
    rules = [{"record": f"q{i}", "expr": re.sub(r"\$__\w+", "5m", target["expr"])} for i, target in enumerate(TARGETS)]
    (tmp_path / "queries.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(TARGETS)} rules found" in promtool("check", "rules", tmp_path / "queries.json")


def test_each_rendered_alert_fires_on_its_fault_and_only_then(tmp_path):
    objects = render(scenario("gateway"))
    job = one(objects, "ServiceMonitor")["spec"]["endpoints"][0]["relabelings"][0]["replacement"]
    (tmp_path / "rules.json").write_text(json.dumps(one(objects, "PrometheusRule")["spec"]))
    assert f"{len(FAULTS)} rules found" in promtool("check", "rules", tmp_path / "rules.json")

    def case(alert, faulty, namespace):
        target = f'{{job="{job}", namespace="{namespace}", instance="pod", '
        series = [
            {"series": name.replace("{", target), "values": f"{values[faulty]}x45"}
            for name, values in FAULTS[alert].items()
        ]
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] * (faulty and namespace == "logging")
        query = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "40m"}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]}

    states = [(False, "logging"), (True, "logging"), (True, "another")]
    cases = [case(alert["alert"], *state) for alert in ALERTS for state in states]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "cases.json")


@pytest.mark.parametrize(("place", "word"), [("dir", "Folder"), ("bucket", "Bucket")])
def test_failures_to_retain_between_scrapes_raise_an_alert_but_a_single_one_does_not(place, word, tmp_path):
    def case(failures, firing):
        series = [
            {"series": f'sidecar_retain_failures_total{{job="dedup-sidecar", place="{place}"}}', "values": failures}
        ]
        ever = 'count by (alertname) (count_over_time(ALERTS{alertstate="firing"}[40m]))'
        expected = [{"labels": f'{{alertname="SidecarRetain{word}Failing"}}', "value": 1}] * firing
        query = {"expr": ever, "eval_time": "40m", "exp_samples": expected}
        return {"interval": "1m", "input_series": series, "promql_expr_test": [query]}

    cases = [case("0+1x45", True), case("0+0x10 1+0x35", False)]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": [str(CHART / "files/alerts.yaml")], "tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "cases.json")


def test_the_dashboard_adds_up_a_bucket_over_servers_and_compares_only_folders_with_the_budget(tmp_path):
    series = [
        {"series": f'sidecar_retained_{name}job="j", instance="{instance}"}}', "values": f"{value}x5"}
        for instance, folder, oldest in [("a", 2, 60), ("b", 5, 200)]
        for name, value in [
            ('bytes{place="dir", ', folder),
            ('bytes{place="bucket", ', 700),
            ("budget_bytes{", 10),
            ("oldest_timestamp_seconds{", oldest),
        ]
    ]
    expected = {"{{namespace}} {{job}} bucket": 1400, "folder": 0.5, "furthest": 240, "least": 100}
    queries = {target["legendFormat"]: f"sum({target['expr'].replace('$job', 'j')})" for target in TARGETS}
    checks = [
        {"expr": queries[legend], "eval_time": "5m", "exp_samples": [{"labels": "{}", "value": value}]}
        for legend, value in expected.items()
    ]
    cases = [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]
    (tmp_path / "cases.json").write_text(json.dumps({"tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "cases.json")


def test_the_dashboard_adds_up_each_teams_saving_over_replicas_and_counts_what_remove_saves(tmp_path):
    steps = {"shop": (600, 150), "idle": (0, 0)}
    series = {
        f'sidecar_name_{way}_bytes_total{{job="j", instance="{instance}", name="{name}"}}': step
        for instance in "ab"
        for name, both in steps.items()
        for way, step in zip(("received", "emitted"), both, strict=True)
    }
    for way, step in {"suppressed": 600, "absorbed": 120, "removed": 6000, "released": 60}.items():
        for dry_run in "true", "false":
            series[f'sidecar_rule_{way}_bytes_total{{job="j", tenant="t", rule="r", dry_run="{dry_run}"}}'] = step
    expected = {
        "Saving of each team": [
            {'{name="shop"}': 6000, '{name="idle"}': 0},
            {'{name="shop"}': 1500, '{name="idle"}': 0},
            {'{name="shop"}': 4500, '{name="idle"}': 0},
            {'{name="shop"}': 0.75},
        ],
        "Bytes saved per team": [{'{name="shop"}': 15, '{name="idle"}': 0}],
        "Bytes saved per rule": [{'{tenant="t", rule="r"}': 111}] * 2,
    }
    panels = {panel["title"]: panel for panel in DASHBOARD["panels"]}
    checks = [
        {
            "expr": re.sub(r"\$__\w+", "5m", target["expr"]).replace("$job", "j").replace("$tenant", "t"),
            "eval_time": "10m",
            "exp_samples": [{"labels": labels, "value": value} for labels, value in samples.items()],
        }
        for title, results in expected.items()
        for target, samples in zip(panels[title]["targets"], results, strict=True)
    ]
    inputs = [{"series": name, "values": f"0+{step}x10"} for name, step in series.items()]
    cases = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    (tmp_path / "cases.json").write_text(json.dumps({"tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "cases.json")


def test_no_two_panels_share_an_id_or_a_place():
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(p["x"] + x, p["y"] + y) for p in places for x in range(p["w"]) for y in range(p["h"])]
    assert len(cells) == len(set(cells)) and len({panel["id"] for panel in DASHBOARD["panels"]}) == len(places)


def test_a_dead_next_hop_raises_one_alert_and_hides_no_other_servers_stalled_tenant(tmp_path):
    series = [
        {"series": f'sidecar_{name}job="dedup-sidecar", instance="{instance}"}}', "values": values}
        for instance, up in [("a", 0), ("b", 1)]
        for name, values in [("next_hop_up{", f"{up}x20"), ('tenant_stalled_seconds{tenant="shop", ', "0+60x20")]
    ]
    firing = [
        {"labels": f'{{alertname="Sidecar{alert}", instance="{instance}"}}', "value": 1}
        for alert, instance in [("NextHopDown", "a"), ("TenantStalled", "b")]
    ]
    query = {"expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})', "eval_time": "10m"}
    cases = [{"interval": "1m", "input_series": series, "promql_expr_test": [query | {"exp_samples": firing}]}]
    (tmp_path / "cases.json").write_text(json.dumps({"rule_files": [str(CHART / "files/alerts.yaml")], "tests": cases}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "cases.json")


@pytest.mark.parametrize(
    ("base", "prefix"),
    [("", ""), ("https://example.com/a", "https://example.com/a/"), ("https://example.com/", "https://example.com/")],
)
def test_each_alert_links_to_a_section_that_names_it(base, prefix):
    objects = render({"mode": "none", "prometheusRule": {"enabled": True, "runbookBaseUrl": base}})
    links = {f"{prefix}{ON_CALL}#{title.lower().replace(' ', '-')}": text for title, text in sections(ON_CALL).items()}
    for rule in one(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]:
        assert f"`{rule['alert']}`" in links[rule["annotations"]["runbook_url"]]


def test_an_alert_can_be_left_out():
    objects = render({"mode": "none", "prometheusRule": {"enabled": True, "disabled": ["SidecarDown"]}})
    left = {rule["alert"] for rule in one(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]}
    assert left == FAULTS.keys() - {"SidecarDown"}
