# Amazon Review Data 2018, as published. HTML is removed, and the rows of a repeated ASIN are merged.
version: 1
name: amazon-2018
reviews: {path: Magazine_Subscriptions_5.json.gz, scale: [1, 5]}
items: {path: meta_Magazine_Subscriptions.json.gz}
