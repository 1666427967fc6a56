"""Language models and encoders: where they come from, and how they compute."""
