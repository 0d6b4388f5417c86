"""ZeroMQ transport: the wire format, sockets, subscriber sessions and remote nodes."""
