"""A comparison as sentences, tables and a page."""
