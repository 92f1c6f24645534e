"""From files to parts. `layout` says how a file is read; `files.read` reads it."""
