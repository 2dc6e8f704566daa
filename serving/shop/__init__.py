"""The shop API: recommendations by user id, event ingestion, stock overrides and A/B tests.

Imports run one way: `api` and `impact` → `service` → `recommend` → `storage` → `schema` and `processes`.
"""
