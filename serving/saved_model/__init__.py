"""Exporting, loading, validating and editing SavedModels. The models themselves are in `facetrec.models`."""
