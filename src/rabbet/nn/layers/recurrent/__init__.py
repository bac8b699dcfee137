"""Recurrent networks: ordinary code over `scan`, so a user's own cell is as fast as these."""
