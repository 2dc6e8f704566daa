"""Finding, decompressing and limiting input files, and the batch type that every format returns."""
