"""What every Baton process shares: settings, request types, gRPC, NATS and Redis."""

__version__ = "0.1.0"  # here, so that a tree which was never installed knows it too
