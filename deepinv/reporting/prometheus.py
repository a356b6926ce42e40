"""``/metrics``: a running inspection's figures, for Prometheus to fetch."""

import math
from collections.abc import Iterable, Mapping

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from deepinv.errors import UserError, setting
from deepinv.evaluation.drift import FolderDrift


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(f"deepinv_{name}", meaning, value)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"deepinv_{name}", meaning, value)


def _by_layer(name: str, meaning: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"deepinv_{name}", meaning, labels=["layer"])
    for layer, value in values.items():
        family.add_metric([layer], value)
    return family


def _drift_metrics(drift: FolderDrift | None) -> list[Metric]:
    """Without a reference, and before the first window, there is no score."""
    last = drift.last_window if drift else {}
    threshold = drift.monitor.threshold if drift else math.nan
    has_drifted = drift is not None and drift.has_drifted()
    return [
        _counter("drift_windows", "Windows that were tested.", drift.windows if drift else 0),
        _counter("drift_alarms", "Windows that raised the alarm.", drift.alarms if drift else 0),
        _gauge("drift_score", "The last window's score.", last.get("score", math.nan)),
        _gauge("drift_threshold", "The score above which the alarm is raised.", threshold),
        _gauge("drifted", "1 if chance does not explain the recent alarms.", has_drifted),
        _gauge("drift_timestamp_seconds", "When the last window closed.", last.get("time", 0)),
        _by_layer("layer_drift_score", "The last window's score by layer.", last.get("layers", {})),
    ]


class MetricsServer(Collector):
    """Listens until it is closed. It shows figures and layers' names, and no file's name.

    It shows nothing before the first ``update``, since a counter at 0 would look like a reset.
    """

    def __init__(self, host: str, port: int) -> None:
        self._metrics: list[Metric] = []
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, self._thread = start_http_server(port, host, registry)
        except OSError as error:
            raise UserError(
                f"cannot listen on {setting('metrics_host')}={host} at "
                f"{setting('metrics_port')}={port}: {error.strerror}"
            ) from error
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{self._server.server_port}/metrics"

    def update(
        self,
        *,
        images: int,
        unreadable: int,
        backlog: int,
        gaps: Mapping[str, float],
        drift: FolderDrift | None,
    ) -> None:
        self._metrics = [  # replaced whole, since the server's threads read it
            _counter("images", "Images that were measured.", images),
            _gauge("unreadable_files", "Files that were skipped.", unreadable),
            _gauge("backlog_files", "Whole files that wait for their turn.", backlog),
            _by_layer("layer_gap", "The gap of all images so far, by layer.", gaps),
            *_drift_metrics(drift),
        ]

    def collect(self) -> Iterable[Metric]:
        return self._metrics

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()
