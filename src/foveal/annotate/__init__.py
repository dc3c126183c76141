"""The annotator: its server, its page, and the process that learns behind it."""
