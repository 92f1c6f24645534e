"""Out-of-fold predictions, and what they tell: how good a model is, and which labels are wrong."""
