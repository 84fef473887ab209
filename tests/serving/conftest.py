from served import served  # noqa: F401
