# MovieLens latest, as published, with half stars.
version: 1
name: movielens-latest
events: {path: ratings.csv, target: 5}
reviews: {path: ratings.csv, scale: [0.5, 5]}
items: {path: movies.csv}
