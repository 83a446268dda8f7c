"""Variants times seeds: planning, running and comparing them."""
