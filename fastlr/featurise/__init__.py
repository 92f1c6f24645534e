"""From columns to features. A featuriser transforms rows, names its features, and is saved."""
