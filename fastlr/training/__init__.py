"""From labelled rows to a model: `pipeline` has the steps."""
