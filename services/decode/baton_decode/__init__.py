"""The decode role: fetches the pages of a prompt and generates from them."""
