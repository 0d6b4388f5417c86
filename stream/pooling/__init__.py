"""Temporal pooling: the frames of a sliding window, or of a whole clip, reduced to one image.

Formulas use the notation of docs/methods.md: F_t is frame t of n, e_t is its flow energy, and
V_t = F_t − mean(F).
"""
