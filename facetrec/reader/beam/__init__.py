"""Reading a table in parallel with Apache Beam."""
