"""An asyncio KV-cache manager for LLM serving."""
