"""Torch modules and losses. torch is imported only once one of them is made."""
