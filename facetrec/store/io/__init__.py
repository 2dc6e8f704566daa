"""Atomic writes, locks and file formats, for a local disk or a bucket."""
