"""A multiprocessing context whose children are forked from a server that has already imported TensorFlow and TFX."""

import multiprocessing

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["facetrec", "facetrec.pipeline.definition"])
