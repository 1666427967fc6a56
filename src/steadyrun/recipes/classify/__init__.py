"""Text classification, with adversarial and semi-supervised training."""
