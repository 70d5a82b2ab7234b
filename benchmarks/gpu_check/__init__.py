"""`make check-gpu`: checks exactness, throughput and memory on this machine's GPU."""
