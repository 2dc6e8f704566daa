"""Production of recommendations: traffic split, model clients, inventory and the trending fallback."""
