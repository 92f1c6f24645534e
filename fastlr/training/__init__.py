"""The steps of training that all kinds of model share, and the flat model's learner."""
