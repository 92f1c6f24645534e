"""From named columns to features. Each kind of featuriser is a module of its name."""
