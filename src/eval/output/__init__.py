"""Showing results: tables, plots, CSV, a result's folder, and the report."""
