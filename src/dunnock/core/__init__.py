"""The backend-agnostic layer: models, contexts, batches and KV pages."""
