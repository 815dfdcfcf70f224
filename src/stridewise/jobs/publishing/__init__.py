"""What makes an export fit to share: its model card, and its upload."""
