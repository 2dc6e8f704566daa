"""Runs a pipeline on this machine, with a progress display and a second process."""
