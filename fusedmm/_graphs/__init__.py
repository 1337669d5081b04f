"""Graphs from files to vectors and pictures."""
