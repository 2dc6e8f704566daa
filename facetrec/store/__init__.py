"""The files under a config's root: published versions, the shop's state and run results. Imports no TensorFlow."""
