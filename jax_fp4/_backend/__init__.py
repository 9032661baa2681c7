"""From a problem to the call that computes it on one device."""
