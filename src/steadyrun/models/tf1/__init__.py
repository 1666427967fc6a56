"""Open the GPT-2 checkpoints that TensorFlow 1 wrote, without TensorFlow."""
