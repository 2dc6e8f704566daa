"""The config file's schema.

Field names are the config's keys. The names and order of the models' settings, and of the fields of `shop.Variant`,
are hashed into stored fingerprints and split ids, so neither may change.
"""
