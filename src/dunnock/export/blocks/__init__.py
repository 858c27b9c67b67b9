"""Encoders that search for each block's scale, where `formats.quants` rounds by a fixed rule."""
