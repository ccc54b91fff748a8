"""Batched data augmentation for any device, and the fixed corruptions for evaluation.

The augmentation never synchronizes with the host: shapes are static, and random values are drawn on the images' device.
Only the first call copies data to that device, to cache the constants.
"""
