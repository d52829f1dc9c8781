"""The policy file and the driver presets."""
