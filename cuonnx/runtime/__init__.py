"""Runs segments: the device, its memory, transfers, launches and graph replay."""
