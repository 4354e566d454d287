"""Host a user's own agent: the APIs that it calls, the tree of its requests, and its program."""
