"""Muon and AdamW over the ranges that a rank owns, and the learning-rate schedules."""
