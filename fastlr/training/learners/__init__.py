"""From examples to a scorer. Each kind of learner is a module of its name."""
