"""A real server on the tiny model, under load, preemptions, client disconnects and faults."""
