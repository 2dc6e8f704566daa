"""Reading users' files into the tables of `facetrec.schema.columns`.

Imports run one way: beam → tables → parsing → formats → files.
"""
