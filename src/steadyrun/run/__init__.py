"""`Run`: the loop that trains on tasks, and the parts that only it needs."""
