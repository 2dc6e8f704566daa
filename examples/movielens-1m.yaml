# MovieLens 1M, as published, with the ratings grouped into three behaviours.
version: 1
name: movielens-1m
events:
  path: ratings.dat
  behaviors: {1: dislike, 2: dislike, 3: neutral, 4: like, 5: like}
  target: like
reviews: {path: ratings.dat, scale: [1, 5]}
items: {path: movies.dat}
