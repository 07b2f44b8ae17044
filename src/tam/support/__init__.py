"""Shared helpers that know nothing about attention: errors, files and command lines."""
