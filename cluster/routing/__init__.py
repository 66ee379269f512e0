"""Chooses engines for requests and carries their frames."""
