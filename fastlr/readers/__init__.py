"""From files to parts. `sniffing` decides how a file is read, and `formats` reads it."""
