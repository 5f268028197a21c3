"""From files to a CONFIG, from a trial to a deployment, and from a RUN to predictions."""
