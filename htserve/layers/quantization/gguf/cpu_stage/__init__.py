"""Matrices that a card's rank keeps in RAM as panels. The CPU multiplies by them in decoding, and the card in prefill.

They are padded to whole tiles, so 256 columns of a panel have the size and the place of their tile.
"""
