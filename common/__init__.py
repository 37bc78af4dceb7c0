"""Plumbing that no reader of the papers needs to open."""
