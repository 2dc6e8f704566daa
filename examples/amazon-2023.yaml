# Amazon Reviews 2023, as published. The item is `parent_asin` in both files.
version: 1
name: amazon-2023
reviews: {path: Subscription_Boxes.jsonl.gz, scale: [1, 5]}
items: {path: meta_Subscription_Boxes.jsonl.gz}
