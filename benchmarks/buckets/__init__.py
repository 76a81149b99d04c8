"""Buckets on localhost, and what is measured on them."""
