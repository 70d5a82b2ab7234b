"""The engine core's process: schedules primaries and siblings."""
