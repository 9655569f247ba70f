"""Recognises recurring loads, and predicts when each ends. Only `reading` touches a file."""
