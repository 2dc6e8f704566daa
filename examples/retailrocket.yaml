# Retailrocket, as published. Each item gets its latest category, as a path from the tree's root.
version: 1
name: retailrocket
events: {path: events.csv, target: transaction}
items:
  path: [item_properties_part*.csv, category_tree.csv]
