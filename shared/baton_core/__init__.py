"""What every Baton process shares: settings, request types, gRPC and NATS."""

__version__ = "0.1.0"  # here, so that a tree which was never installed knows it too
