"""Values that are missing at random, marginalized exactly."""
