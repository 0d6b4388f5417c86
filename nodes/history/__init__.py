"""The history: events, their images and cycle counts, in SQLite and files under one directory."""
