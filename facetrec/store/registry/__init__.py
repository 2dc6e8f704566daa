"""The model registry: published versions, their metadata and their labels."""
