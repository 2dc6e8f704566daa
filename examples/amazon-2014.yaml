# Amazon product data 2014, as published. The metadata's lines are Python literals.
version: 1
name: amazon-2014
reviews: {path: reviews_Musical_Instruments_5.json.gz, scale: [1, 5]}
items: {path: meta_Musical_Instruments.json.gz}
