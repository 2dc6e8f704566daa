# MovieLens 100K, as published. The ratings train both models: to MAINT, each rating is a behaviour.
version: 1
name: movielens-100k
events: {path: u.data, target: 5}
reviews: {path: u.data, scale: [1, 5]}
items: {path: u.item}
