"""What every Baton process shares: settings, request types, gRPC, NATS and Redis."""
