"""`facetrec impact`: the analysis of an A/B test from the impression log and the events that followed."""
