"""One HTML page on a policy. The modules work out what each figure shows, and `templates/` draws it."""
