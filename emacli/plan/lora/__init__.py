"""Averages LoRAs by their updates, `scale * B @ A`, where averaging the factors would be wrong."""
