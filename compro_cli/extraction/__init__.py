"""Region features from images: the detector, the encoder and their cache."""
