import json
import re
from pathlib import Path
from types import SimpleNamespace

from prometheus_client.parser import text_string_to_metric_families

from cluster.metrics import render
from engine_core.stats import EngineStats, GpuStats
from tests.engine_core.fakes import Recorder, fake_engine, new_request

ROOT = Path(__file__).parents[2]


def scrape(models):
    text = render({name: SimpleNamespace(stats=stats.copy) for name, stats in models.items()})
    return list(text_string_to_metric_families(text.decode()))


def samples(models):
    return [sample for family in scrape(models) for sample in family.samples]


def values(models, name, label):
    return {sample.labels[label]: sample.value for sample in samples(models) if sample.name == name}


EVERYTHING = {"m": {"e": EngineStats(gpu=GpuStats(1, 2, 0.5, ("lost",)))}}


def test_every_engine_of_every_model_is_reported():
    recorder = Recorder(fake_engine())
    recorder.run(new_request([1] * 20, max_tokens=7))
    models = {"small": {"a": recorder.engine.stats(), "b": EngineStats()}, "asleep": {}}
    assert values(models, "cownose_generated_tokens_total", "engine") == {"a": 7, "b": 0}
    assert values(models, "cownose_inter_token_seconds_count", "engine") == {"a": 6, "b": 0}
    assert values(models, "cownose_engines", "model") == {"small": 2, "asleep": 0}


def test_buckets_are_cumulative_and_include_their_bound():
    stats = EngineStats()
    for seconds in (0.001, 0.002, 1e6):
        stats.queue_time.observe(seconds)
    buckets = values({"m": {"e": stats}}, "cownose_queue_seconds_bucket", "le")
    assert (buckets["0.001"], buckets["0.0025"], buckets["300.0"], buckets["+Inf"]) == (1, 2, 2, 3)


def test_a_reading_that_the_gpu_does_not_give_is_left_out():
    models = {"m": {"cpu": EngineStats(), "gpu": EngineStats(gpu=GpuStats(5, 8, None))}}
    assert values(models, "cownose_gpu_memory_used_bytes", "engine") == {"gpu": 5}
    assert values(models, "cownose_gpu_utilization_ratio", "engine") == {}


def test_label_values_stay_text():
    name = 'é"} 1\ncownose_forged{a="\\'
    assert {sample.labels["model"] for sample in samples({name: {"e": EngineStats()}})} == {name}


def test_every_query_of_the_dashboard_names_metrics_that_exist():
    dashboard = json.loads((ROOT / "configs/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    existing = {sample.name for sample in samples(EVERYTHING)}
    assert queries
    for query in queries:
        names = set(re.findall(r"cownose_\w+", query))
        assert names and names <= existing, query


def test_the_manual_lists_exactly_the_metrics_that_exist():
    listed = set(re.findall(r"`(cownose_\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert listed == {family.name + "_total" * (family.type == "counter") for family in scrape(EVERYTHING)}
