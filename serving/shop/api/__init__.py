"""The HTTP layer of the shop API: routes, middleware and the web server."""
