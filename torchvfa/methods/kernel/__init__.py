"""Methods whose features are a kernel at the samples."""
