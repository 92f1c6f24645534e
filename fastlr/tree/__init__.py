"""Training a label tree, for very many labels."""
