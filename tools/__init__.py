"""Programs for developing Baton. A package, so that no installed `tools` can shadow it."""
