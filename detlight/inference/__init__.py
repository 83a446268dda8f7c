"""Using a trained detector: on new images, or on a whole data set."""
