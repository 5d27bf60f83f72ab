"""What a search's trials show besides a winner: settings' importances, and learning curves."""
