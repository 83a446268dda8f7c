"""A reader for each annotation format, and the checks that compare what it read with the images."""
