"""`swa`: sliding-window attention. It is `gqa`, in which a query sees only the latest `model.swa.window` keys."""
