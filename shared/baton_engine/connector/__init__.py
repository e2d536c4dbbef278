"""The KV connector: pages that come from outside this worker's KV cache, and pages that leave it.

It runs on the leader's event loop. `handoff` holds the ranks' part, which moves the bytes.
"""
