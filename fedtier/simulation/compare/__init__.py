"""The presets beside training without federation."""
