"""Progress, the log, TensorBoard and HTML: all drawn from the records that the engine hands over."""
