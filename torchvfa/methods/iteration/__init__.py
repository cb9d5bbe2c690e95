"""Policy iteration and off-policy evaluation, over any method that evaluates a policy."""
