"""Streams that any replica can take over, lane by lane."""
