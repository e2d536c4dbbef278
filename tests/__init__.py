"""A package, so that no installed `tests` can shadow it."""
