"""Compiles and runs requests' grammars in processes of their own, where a crash or a deadline
costs only one request.

    worker ─► server ─► compiled grammar ─► matcher
              (one)     (one per grammar)   (one per request)

Each is a fork of the one before, so the vocabulary and a compiled grammar are in memory once.
"""
