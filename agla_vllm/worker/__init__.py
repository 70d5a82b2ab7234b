"""The worker's process: fuses logits and masks embeddings."""
