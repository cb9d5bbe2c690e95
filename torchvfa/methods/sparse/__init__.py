"""Methods that select a few of many given features."""
