"""A trained model: it predicts, explains itself, and is saved and loaded."""
