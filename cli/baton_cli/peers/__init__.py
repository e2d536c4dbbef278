"""What each flag of SGLang and vLLM means in Baton. `table` sorts them, by topic."""
