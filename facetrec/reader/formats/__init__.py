"""Decoding each file format into batches of strings, and finding a table's columns among a file's."""
