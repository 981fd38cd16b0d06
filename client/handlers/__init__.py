"""A function for each request, in a module named like the request's own. Only numbers come back."""
