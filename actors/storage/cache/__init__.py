"""Copies of what SQL holds, in memory and in LMDB."""
