"""What surrounds any training loop: the lock, resuming, saving, steering and logging."""
