"""Interpolators: weights over basis points that are non-negative and sum to one."""
