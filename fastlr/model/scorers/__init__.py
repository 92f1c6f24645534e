"""From features to scores. Each kind of scorer is a module of its name."""
