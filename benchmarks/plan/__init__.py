"""The quality and the speed of plans, and what chains save a search."""
