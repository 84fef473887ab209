"""Compares run folders: tables, figures and one page. Nothing here imports torch."""
