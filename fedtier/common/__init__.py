"""Settings, mathematics and stored formats. Nothing here imports Flower."""
