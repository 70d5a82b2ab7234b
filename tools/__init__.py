"""Commands for this package's maintainers."""
