"""The keys of a packed batch, which the pipeline trains `Mamf` on.

A packed batch holds each distinct item and each distinct review once, so that each is encoded once. Its examples
refer to them by index.

| Key                 | Shape                   | Content                                                        |
|---------------------|-------------------------|----------------------------------------------------------------|
| "user"              | [example_count]         | User ids                                                       |
| "rating"            | [example_count]         | Normalized ratings, from 0 to 1                                |
| ITEM_INDICES        | [example_count]         | The index of the example's item among the distinct items       |
| REVIEW_INDICES      | [example_count, n]      | The indices of the reviews that it reads, padded with -1       |
| USES_OWN_REVIEW     | [example_count]         | True if it reads its own review; false for the user's profile  |
| IS_VALID            | [example_count]         | False for padding                                              |
| "item"              | [item_count]            | The ids of the distinct items                                  |
| each item feature   | [item_count, length]    | Their word or label ids, padded with 0                         |
| the user feature    | [review_count, length]  | The word ids of the distinct reviews, padded with 0            |
"""

ITEM_INDICES = "item_indices"
REVIEW_INDICES = "review_indices"
USES_OWN_REVIEW = "uses_own_review"
IS_VALID = "is_valid"
