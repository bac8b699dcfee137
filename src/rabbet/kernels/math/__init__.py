"""Arithmetic and elementary functions on registers of any lane count, with no library calls."""
