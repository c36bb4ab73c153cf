"""Off-policy evaluation: what a policy is worth, from the episodes of another."""
