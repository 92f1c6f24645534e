"""Writing results and copies of rows, to files and folders that never lose what they hold."""
