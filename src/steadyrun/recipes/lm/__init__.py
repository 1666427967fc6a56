"""Language models: train, score, sample and export them."""
