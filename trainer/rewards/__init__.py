"""What rewards of every kind share: calling a user's function, summing sources, and advantages."""
