"""Ranking search strategies by predicted cost, after Dunkelau and Baldus (OVERLAY 2021).

Only `approaches` needs scikit-learn, and only training imports it.
"""
