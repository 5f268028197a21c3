"""Our own gRPC link. It moves bytes and does no arithmetic."""
