"""Byte ranges to tensors, on threads, under a budget, with CRC32."""
