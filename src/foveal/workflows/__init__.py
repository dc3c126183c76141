"""What is done with a trained model: evaluating, exporting and adapting it."""
