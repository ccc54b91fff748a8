"""What a training run stores: its settings (the recipe), its files, its weights, and its initial checkpoint."""
