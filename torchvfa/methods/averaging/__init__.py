"""Methods that average their targets, and so cannot diverge."""
