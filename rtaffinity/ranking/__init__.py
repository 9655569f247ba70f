"""Ranking search strategies by predicted cost, after Dunkelau and Baldus (OVERLAY 2021)."""
