"""Compares the BLIP-ITM matcher with LAVIS, on the same weights."""
