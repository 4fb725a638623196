"""Decides: layouts and capacity. No asyncio, threads, files or clock."""
