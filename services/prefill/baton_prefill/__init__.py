"""The prefill role: computes prompts and sends their pages to decode workers."""
