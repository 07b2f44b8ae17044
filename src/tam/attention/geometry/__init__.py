"""Where keys lie, as a query sees them. It knows no kernel and no cache."""
