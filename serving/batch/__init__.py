"""Beam jobs over all users or items: `facetrec score` and `facetrec histories`."""
