"""Turns records into Rich tables and text."""
