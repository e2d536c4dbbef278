"""The `baton.v1` gRPC API. `make proto` regenerates the Python from the .proto files."""
