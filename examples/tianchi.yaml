# Tianchi's mobile recommendation log, as published. Behaviours 1 to 4 become view, favorite, cart and buy.
version: 1
name: tianchi
events: {path: tianchi_mobile_recommend_train_user.csv, target: buy}
