"""The ranks' part of the cache tiers: host memory, the copies to and from it, and the files.

The leader decides what goes where, in `connector`.
"""
