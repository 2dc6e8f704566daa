"""The shop's current state, which changes without training: the catalogue, stock and API events."""
