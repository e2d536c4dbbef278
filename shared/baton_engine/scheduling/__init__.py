"""Deciding what each step does. Nothing here holds a tensor or does I/O."""
