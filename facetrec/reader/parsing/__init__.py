"""Converting batches of strings into typed rows and rejects."""
