"""How many trials each search needs, on simulated hosts and recorded landscapes."""
