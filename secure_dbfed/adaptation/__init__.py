"""`adapt`: its settings, its federation, its measurements and its run folder."""
