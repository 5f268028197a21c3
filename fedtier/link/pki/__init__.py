"""The fleet's certificates: issuing, reading and revoking them."""
