"""Shows a run: live as it trains, or from its output folder."""
