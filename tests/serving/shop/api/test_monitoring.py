"""The model's age and the latest run's result in `/health` and `/metrics`."""

from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client.parser import text_string_to_metric_families

import facetrec
from facetrec.store.last_run import record_run
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.results import RunResult
from facetrec.store.version_files import MANIFEST_FILE
from tests.support.servers import wait_until

FINGERPRINT = Fingerprint(data="", settings="", code="")
HOUR = timedelta(hours=1)


def approximate_hours(hour_count):
    return pytest.approx(3600 * hour_count, abs=600)


def get_samples(api):
    """Return the metrics' values by name and label values."""
    families = text_string_to_metric_families(api.get_metrics())
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def wait_for_run_status(api, status):
    wait_until(lambda: (api.get("/health")["last_run"] or {}).get("status") == status)


def test_health_and_metrics_give_the_ages_and_the_latest_run(site):
    now = datetime.now(UTC)
    manifest = Manifest(
        model="maint",
        created=now - 2 * HOUR,
        fingerprint=FINGERPRINT,
        trained_until=int((now - 5 * HOUR).timestamp()),
        data={},
        metrics={},
    )
    (site.layout.get_serving_directory("maint") / "1" / MANIFEST_FILE).write_text(manifest.model_dump_json())
    with site.skip_export().run_api(poll_interval_seconds=0.01) as api:
        health = api.get("/health")
        assert health["model_age_seconds"] == {"live": approximate_hours(2)}
        assert health["data_age_seconds"] == {"live": approximate_hours(5)}
        assert health["last_run"] is None

        result = RunResult(
            model="maint", status="refused", reason="", version=1, finished=now - HOUR, fingerprint=FINGERPRINT
        )
        result_file = site.layout.get_result_file("maint")
        result_file.parent.mkdir()
        result_file.write_text(result.model_dump_json())
        wait_for_run_status(api, "refused")
        samples = get_samples(api)
        assert samples["facetrec_model_version", "live"] == 1
        assert samples["facetrec_model_age_seconds", "live"] == approximate_hours(2)
        assert samples["facetrec_data_age_seconds", "live"] == approximate_hours(5)
        assert samples[("facetrec_last_run_age_seconds",)] == approximate_hours(1)
        assert (samples["facetrec_last_run_status", "refused"], samples["facetrec_last_run_status", "failed"]) == (1, 0)

        record_run(site.layout, {"maint": "unchanged"})
        wait_for_run_status(api, "unchanged")


def test_health_reports_a_run_that_failed(site):
    with site.skip_export().run_api(poll_interval_seconds=0.01) as api:
        (site.directory / "items.csv").unlink()
        with pytest.raises(facetrec.InputError):
            facetrec.run(site.config, progress=False)
        wait_for_run_status(api, "failed")
