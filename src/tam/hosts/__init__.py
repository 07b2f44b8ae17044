"""Toroidal attention inside pretrained models: converting, loading and exporting them."""
