"""Quorums for people who bring their own scheme: the public clients, and what serves them."""
