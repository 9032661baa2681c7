"""What every kernel is written against: problems, plans, targets, NVRTC and the cache."""
