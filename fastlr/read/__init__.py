"""From files to parts: finding the format and the columns, and reading the rows."""
