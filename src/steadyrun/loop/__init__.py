"""`Loop`: a script's own training loops, made to survive a kill."""
