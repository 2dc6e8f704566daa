"""The routes `/health` and `/metrics`."""

import time
from collections.abc import Iterator
from typing import Any, get_args

from fastapi import APIRouter
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from facetrec.serving.shop import schema
from facetrec.serving.shop.api.responses import make_json_response
from facetrec.serving.shop.service import ShopService
from facetrec.store.last_run import RunStatus


def add_monitoring_routes(router: APIRouter, service: ShopService, registry: CollectorRegistry) -> None:
    """Add both routes. They respond from memory, so neither waits for the model server or for a file."""
    registry.register(_HealthCollector(service))

    @router.get("/health", name="health", tags=["monitoring"], response_model=schema.HealthResponse)
    async def get_health() -> Response:
        """The status is 200 even when degraded, because the API still responds. The server's log has each error."""
        return make_json_response(_describe_health(service))

    @router.get("/metrics", name="metrics", tags=["monitoring"], response_class=Response)
    async def get_metrics() -> Response:
        """Metrics in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _HealthCollector(Collector):
    """Exports the values of `/health` as gauges. An age that is not known has no sample."""

    def __init__(self, service: ShopService) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        health = _describe_health(self._service)
        versions = {variant: number or 0 for variant, number in health["versions"].items()}
        yield _make_gauge("model_version", "The served model version, or 0 if there is none", "variant", versions)
        yield _make_gauge("model_age_seconds", "Since the weights were pushed", "variant", health["model_age_seconds"])
        yield _make_gauge("data_age_seconds", "Since the last training row", "variant", health["data_age_seconds"])
        yield GaugeMetricFamily(
            "facetrec_faults", "Background tasks whose latest attempt failed", len(health["faults"])
        )
        last_run = health["last_run"]
        if last_run:
            indicators = {status: int(status == last_run["status"]) for status in get_args(RunStatus)}
            yield _make_gauge("last_run_status", "1 for the status of the latest run", "status", indicators)
            yield GaugeMetricFamily("facetrec_last_run_age_seconds", "Since its end", last_run["age_seconds"])


def _make_gauge(name: str, description: str, label_name: str, values_by_label: dict[str, Any]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"facetrec_{name}", description, labels=[label_name])
    for label, value in values_by_label.items():
        if value is not None:
            gauge.add_metric([label], value)
    return gauge


def _describe_health(service: ShopService) -> dict[str, Any]:
    """Return the body of a `HealthResponse`."""
    versions = {variant: client.version for variant, client in service.recommender.model_clients.items()}
    last_run = None
    if service.last_run:
        age_seconds = _compute_age_seconds(service.last_run.finished.timestamp())
        last_run = {"status": service.last_run.statuses[service.model_name], "age_seconds": age_seconds}
    return {
        "status": "degraded" if service.task_errors else "ok",
        "versions": {variant: version.number if version else None for variant, version in versions.items()},
        "faults": list(service.task_errors),
        "model_age_seconds": {
            variant: _compute_age_seconds(version.info.push_time) if version else None
            for variant, version in versions.items()
        },
        "data_age_seconds": {
            variant: _compute_age_seconds(version.info.last_training_row_time) if version else None
            for variant, version in versions.items()
        },
        "last_run": last_run,
    }


def _compute_age_seconds(epoch_seconds: float | None) -> int | None:
    return None if epoch_seconds is None else max(0, int(time.time() - epoch_seconds))
