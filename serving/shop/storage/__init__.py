"""The state of the shop API: events, histories, impressions, and the erasure of users from them."""
