"""The status in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ftrt.coord.machines.job import EventKind
from ftrt.coord.monitor.ledger import CAUSES
from ftrt.coord.status import STATES, Health, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(status: Status) -> bytes:
    return generate_latest(_Snapshot(status))


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from self._job()
        yield from self._costs()
        yield from self._replicas()

    def _job(self) -> Iterator[Metric]:
        status, saved = self._status, self._status.checkpoint
        age_s = status.time - saved.time if saved and saved.time else None
        for name, meaning, value in [
            ("step", "The job's step", status.step),
            ("quorum_id", "The number of the last quorum", status.quorum_id),
            ("min_replicas", "The fewest replicas that may train", status.min_replicas),
            ("steps_per_second", "The recent rate of committed steps", status.steps_per_second),
            ("committed_ratio", "The share of time in committed steps", status.committed_share),
            ("round_wait_seconds", "The age of the oldest unanswered request", status.waited_s),
            ("samples_per_second", "The recent rate of samples", status.samples_per_second),
            ("checkpoint_step", "The step of the last checkpoint", saved.step if saved else None),
            ("checkpoint_age_seconds", "Time since it was written", age_s),
            ("checkpoint_failing", "1 if a later one failed", int(bool(status.checkpoint_failure))),
        ]:
            if value is not None:
                yield GaugeMetricFamily(f"ftrt_{name}", meaning, value)
        health = GaugeMetricFamily("ftrt_health", "1 for the job's headline", labels=["health"])
        for word in get_args(Health):
            health.add_metric([word], word == status.health)
        means = GaugeMetricFamily("ftrt_recorded", "A mean from share.record", labels=["name"])
        for name, mean in status.means.items():
            means.add_metric([name], mean)
        events = CounterMetricFamily("ftrt_events", "Events of each kind", labels=["kind"])
        for kind in get_args(EventKind):
            events.add_metric([kind], status.event_counts.get(kind, 0))
        yield from (health, means, events)

    def _costs(self) -> Iterator[Metric]:
        status = self._status
        for name, meaning, value in [
            # A counter must not fall when the job does.
            ("committed_seconds", "Time in committed steps", status.committed_s + status.undone_s),
            ("undone_seconds", "The part of it that a fallback undid", status.undone_s),
            ("short_handed_seconds", "Missing replicas' part of it", status.short_handed_s),
            ("dropped_steps", "Attempts that were dropped", status.dropped_steps),
            ("mended_steps", "Steps that a mend saved", status.mended_steps),
            ("undone_steps", "Committed steps that a fallback undid", status.undone_steps),
        ]:
            yield CounterMetricFamily(f"ftrt_{name}", meaning, value)
        yield GaugeMetricFamily("ftrt_lost_seconds", "Time in no step that stands", status.lost_s)
        yield GaugeMetricFamily(
            "ftrt_fault_cost_seconds", "What faults have cost in all", status.fault_cost_s
        )
        costs = GaugeMetricFamily("ftrt_cost_seconds", "Time lost to each cause", labels=["cause"])
        for cause in CAUSES:
            costs.add_metric([cause], status.cost_by_cause.get(cause, 0))
        yield costs

    def _replicas(self) -> Iterator[Metric]:
        everyone = [*self._status.replicas, *self._status.gone]
        counts = Counter(replica.state for replica in everyone)
        total = GaugeMetricFamily("ftrt_replicas", "Replicas in each state", labels=["state"])
        for state in STATES:
            total.add_metric([state], counts[state])
        one, each = ["replica_id"], ["replica_id", "state"]
        step = GaugeMetricFamily("ftrt_replica_step", "Its last reported step", labels=one)
        heard = GaugeMetricFamily(
            "ftrt_replica_last_heartbeat_seconds", "Time since it was last heard", labels=one
        )
        current = GaugeMetricFamily("ftrt_replica_state", "1 for its present state", labels=each)
        spent = CounterMetricFamily("ftrt_replica_seconds", "Its time in each state", labels=each)
        for replica in everyone:
            step.add_metric([replica.replica_id], replica.step)
            heard.add_metric([replica.replica_id], replica.last_heartbeat_s)
            current.add_metric([replica.replica_id, replica.state], 1)
            for state, seconds in replica.seconds.items():
                spent.add_metric([replica.replica_id, state], seconds)
        yield from (total, step, heard, current, spent)
        for name, meaning, field in [
            ("batch_seconds", "Its median time for a batch", "batch_s"),
            ("quota", "Its batches in a full step", "quota"),
            ("waiting_ratio", "The share of its time that it waits for others", "waiting_share"),
            ("lagging_seconds", "How long it has been waited for or left behind", "lagging_s"),
        ]:
            gauge = GaugeMetricFamily(f"ftrt_replica_{name}", meaning, labels=one)
            for replica in self._status.replicas:
                if (value := getattr(replica, field)) is not None:
                    gauge.add_metric([replica.replica_id], value)
            yield gauge
