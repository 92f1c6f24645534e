"""From bytes to fields, and from fields to numbers, dates and hashes."""
