"""Support for configs of earlier formats: each function replaces a section's retired keys with their successors.

The functions take unvalidated values and don't modify them. A key that the config sets itself takes precedence.
"""

from typing import Any

_MAX_RANKER_CANDIDATES = 1000  # the limit of `ranker.candidates`; `shortlist` had none


def migrate_maint_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Replace `repeat` and `evidence`, which switched on the parts that the ranker has replaced.

    The ranker is enabled if either is true. `repeat` without `evidence` used no item-to-item scores. Both were true
    by default, and false in the paper's preset.
    """
    migrated = dict(values)
    is_enabled_by_default = migrated.get("preset") != "paper"
    uses_repeat = migrated.pop("repeat", is_enabled_by_default)
    uses_item_to_item = migrated.pop("evidence", is_enabled_by_default)
    is_ranker_enabled = bool(uses_repeat or uses_item_to_item)
    if is_ranker_enabled != is_enabled_by_default:
        migrated = _with_default(migrated, "ranker", "enabled", is_ranker_enabled)
    if uses_repeat and not uses_item_to_item:
        migrated = _with_default(migrated, "scorers", "neighbours", 0)
    return migrated


def migrate_mamf_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Replace `shortlist` with `ranker.candidates`."""
    migrated = dict(values)
    candidate_count = migrated.pop("shortlist", None)
    if candidate_count is None:
        return migrated
    if isinstance(candidate_count, int):  # any other type is left for validation to report
        candidate_count = min(candidate_count, _MAX_RANKER_CANDIDATES)
    return _with_default(migrated, "ranker", "candidates", candidate_count)


def _with_default(values: dict[str, Any], section: str, key: str, default: Any) -> dict[str, Any]:
    """Return `values` with `section.key` set to `default`, unless it is set or the section is not a dict."""
    section_values = values.get(section, {})
    if not isinstance(section_values, dict):
        return values
    return values | {section: {key: default} | section_values}
