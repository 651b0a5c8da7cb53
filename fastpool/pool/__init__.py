"""The thread pool. Its public names are exported by ``fastpool``."""
