"""The command. `main` only parses; each job is imported when it runs, which keeps --help quick."""
