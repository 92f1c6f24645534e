"""From the records of a table to a model. docs/whole-rows.md states the rules."""
