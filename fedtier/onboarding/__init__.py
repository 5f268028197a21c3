"""From files to a CONFIG, and from a trial to a deployment."""
