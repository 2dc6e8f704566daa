# Taobao's UserBehavior, as published: no header, and a category in each row.
version: 1
name: taobao
events: {path: UserBehavior.csv, target: buy}
