"""Training data, new models, and batches for a training loop."""
