"""Running a trained model: the training modules with weights alone, their caches, prefill and decoding."""
