"""Dividing rows between training and validation, and weighting how often each is drawn."""
