"""Methods that generate features from their own errors or values."""
