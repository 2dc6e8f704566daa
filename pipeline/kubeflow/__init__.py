"""Compiles the pipeline for Kubeflow Pipelines and Vertex AI, and runs its steps in their containers."""
