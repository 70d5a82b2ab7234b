"""The API server's process (offline, the caller's): validates requests and builds siblings."""
