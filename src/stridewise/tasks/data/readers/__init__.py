"""Reads files of any usual format as rows. Nothing here knows what a problem is."""
