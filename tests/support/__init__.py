"""Helpers, oracles and mocks that several test modules use."""
