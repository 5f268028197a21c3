"""Settings: what they are, the presets, and how they are loaded and checked."""
