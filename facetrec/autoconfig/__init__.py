"""Inference of a config from data files (`facetrec init`), and statistics of the data (`facetrec check`)."""
