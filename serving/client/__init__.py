"""The Python API: `Recommender` runs a model in this process, and `Client` calls a model server."""
