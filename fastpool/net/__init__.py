"""Socket workers. Their public names are exported by ``fastpool``."""
